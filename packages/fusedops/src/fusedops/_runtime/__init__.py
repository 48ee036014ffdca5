"""What happens at a call: plans and their launches, autograd, the dispatcher and DTensors."""
