"""What each kernel computes, the kernel IR, and the schedules that turn one into the other."""
