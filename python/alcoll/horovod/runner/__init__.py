"""Starting jobs as Horovod does."""
