//! Vendor libraries, each behind a small plugin that is loaded on first use.
