"""What a step changes once its gradients are known."""
