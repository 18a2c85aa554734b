//! The real host and the command, on files and programs that the tests make.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use alcoll_build::plan::PluginName;
use alcoll_build::{Host, Plan, RealHost};
use tempfile::TempDir;

/// A folder with a space in its name, filled by a shell script.
fn tree(script: &str) -> TempDir {
    let dir = TempDir::with_prefix("alcoll test ").unwrap();
    let status = Command::new("sh")
        .args(["-ec", script])
        .current_dir(&dir)
        .status();
    assert!(status.unwrap().success());
    dir
}

fn command(args: &[&str], vars: &[(&str, &Path)]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_alcoll-build"));
    command
        .args(args)
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap());
    command.envs(vars.iter().copied()).output().unwrap()
}

#[test]
fn libraries_and_archives_are_read() {
    let dir = tree(
        r#"echo 'const char *banner(void) { return "NCCL version 2.15.5+cuda11.8"; }' > a.c
        echo 'int other;' > b.c
        cc -O2 -fPIC -c a.c b.c
        cc -shared a.o -Wl,-soname,libnccl.so.2,--no-as-needed -lm -o lib.so
        ar rcs lib.a b.o a.o
        head -c 200 lib.so > cut.so
        cp lib.so foreign.so
        printf '\025' | dd of=foreign.so bs=1 seek=18 conv=notrunc status=none"#,
    );
    let (host, path) = (RealHost::new(), |name| dir.path().join(name));
    let linkage = host.linkage(&path("lib.so")).unwrap();
    assert_eq!(linkage.soname.as_deref(), Some("libnccl.so.2"));
    assert!(linkage.needed.contains(&"libm.so.6".to_owned()));
    for name in ["lib.so", "lib.a"] {
        assert_eq!(
            host.strings(&path(name), "NCCL version "),
            ["NCCL version 2.15.5+cuda11.8"]
        );
    }
    for (name, fault) in [
        ("a.c", "not a 64-bit ELF"),
        ("cut.so", "damaged"),
        ("foreign.so", "another processor"),
    ] {
        assert!(
            host.linkage(&path(name)).unwrap_err().contains(fault),
            "{name}"
        );
    }
}

#[test]
fn a_program_that_hangs_is_ended() {
    let start = Instant::now();
    let host = RealHost::with_timeout(Duration::from_millis(50));
    let error = host.run(Path::new("sleep"), &["60"]).unwrap_err();
    assert_eq!(error, "did not finish within 50ms");
    assert!(start.elapsed() < Duration::from_secs(30));
}

#[test]
fn a_broken_wrapper_fails_the_command_with_its_own_words() {
    let dir = tree(
        r#"printf '#!/bin/sh\necho ------ >&2; echo no licence >&2; echo server >&2; exit 3' > mpicc
        chmod +x mpicc"#,
    );
    let output = command(&["plan"], &[("MPICC", &dir.path().join("mpicc"))]);
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        stderr.contains("mpicc -show failed (exit status: 3): no licence server"),
        "{stderr}"
    );
}

#[test]
fn pkg_config_finds_an_mpi_and_prints_nothing_for_cargo() {
    let dir = tree(
        r#"mkdir headers libs
        echo '#define MPICH_VERSION "4.2.1"' > headers/mpi.h
        echo 'int MPI_Init;' | cc -shared -fPIC -x c - \
            -Wl,-soname,libmpi.so.12 -o libs/libmpi.so.12"#,
    );
    let root = dir.path().to_str().unwrap();
    let package = format!(
        "Name: mpich\nDescription: a test\nVersion: 4.2.1\n\
         Cflags: \"-I{root}/headers\"\nLibs: \"-L{root}/libs\" -lmpi\n"
    );
    fs::write(dir.path().join("mpich.pc"), package).unwrap();
    let output = command(&["plan", "--json"], &[("PKG_CONFIG_PATH", dir.path())]);
    let plan: Plan = serde_json::from_slice(&output.stdout).unwrap();
    let libraries = &plan.plugin(PluginName::MpiMpich).unwrap().libraries;
    assert!(
        libraries.contains(&dir.path().join("libs/libmpi.so.12")),
        "{libraries:?}"
    );
}
