//! Records the target triple, which `cc` and `cmake` need when no cargo is there to tell them.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let target = std::env::var("TARGET").expect("cargo sets TARGET");
    println!("cargo::rustc-env=NATIVE_TRIPLE={target}");
}
