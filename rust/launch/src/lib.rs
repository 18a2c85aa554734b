//! Launcher environments and the local launcher.
