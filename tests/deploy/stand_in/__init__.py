"""A node for a real control plane that runs pods as Docker containers. It is no kubelet, and has no NetworkPolicies."""
