"""Times the planner's candidates on this GPU, to find geometries that beat its own."""
