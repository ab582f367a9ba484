"""`cbjax bench`: workloads, their roofline, and their runs on cbjax and on its peers."""
