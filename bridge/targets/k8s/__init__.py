"""`k8s://namespace/service`: finding and scaling simulator pods."""
