"""What Horovod's packages for the frameworks share."""
