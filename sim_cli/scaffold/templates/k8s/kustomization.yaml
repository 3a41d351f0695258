# Simulator pods behind k8s://@namespace/@name. They wait for the Secret @secret, with the key `token`.
resources: @top_resources
