"""The engines that workers can run. `interface` is all that the coordinator knows of them."""
