use alcoll_build::plan::ComponentName::Mpi;
use insta::assert_snapshot;

use crate::installs::{INTEL_MPI, MPICH, OPEN_MPI};
use crate::machine::Machine;
use crate::report;

const LIB: &str = "/usr/lib/x86_64-linux-gnu";

/// Debian 12 with both families.
fn debian() -> Machine {
    let open = format!(
        "gcc -I{LIB}/openmpi/include -I{LIB}/openmpi/include/openmpi -L{LIB}/openmpi/lib -lmpi"
    );
    let mpich = format!("gcc -Wl,-z,relro -I/usr/include/x86_64-linux-gnu/mpich -L{LIB} -lmpich");
    Machine::new()
        .file(format!("{LIB}/openmpi/include/mpi.h"), OPEN_MPI)
        .plain_library(LIB, "libmpi.so.40")
        .link(format!("{LIB}/openmpi/lib/libmpi.so"), "../../libmpi.so.40")
        .wrapper("/usr/bin/mpicc.openmpi", &open)
        .link("/usr/bin/mpicc", "mpicc.openmpi")
        .file("/usr/include/x86_64-linux-gnu/mpich/mpi.h", MPICH)
        .plain_library(LIB, "libmpich.so.12")
        .wrapper("/usr/bin/mpicc.mpich", &mpich)
}

#[test]
fn layouts() {
    let fedora = Machine::new()
        .file("/usr/include/openmpi-x86_64/mpi.h", OPEN_MPI)
        .plain_library("/usr/lib64/openmpi/lib", "libmpi.so.40")
        .wrapper(
            "/usr/lib64/openmpi/bin/mpicc",
            "gcc -I/usr/include/openmpi-x86_64 -L/usr/lib64/openmpi/lib -lmpi",
        );
    let placeholder = r#"gcc -I"I_MPI_SUBSTITUTE_INSTALLDIR/include"
        -L"I_MPI_SUBSTITUTE_INSTALLDIR/lib/release" -lmpi"#;
    let intel = Machine::new()
        .file("/impi/include/mpi.h", INTEL_MPI)
        .plain_library("/impi/lib/release", "libmpi.so.12")
        .wrapper("/impi/bin/mpicc", placeholder)
        .on_path("/impi/bin");
    let cray = Machine::new()
        .file("/cray/include/mpi.h", MPICH)
        .file(
            "/cray/include/cray_version.h",
            "#define CRAY_MPICH_VERSION 8.1.29\n",
        )
        .plain_library("/cray/lib", "libmpi_gnu_123.so.12")
        .set("CRAY_MPICH_DIR", "/cray");
    let spectrum = Machine::new()
        .file("/smpi/include/mpi.h", OPEN_MPI)
        .plain_library("/smpi/lib", "libmpi_ibm.so.3")
        .set("MPI_HOME", "/smpi");
    let mvapich = Machine::new()
        .mpi(
            "/mv",
            &format!("{MPICH}#define MVAPICH2_VERSION \"2.3.7\"\n"),
        )
        .package("mvapich2", "/mv/include", "/mv/lib");
    let spaces = Machine::new()
        .mpi("/my own mpi", OPEN_MPI)
        .wrapper(
            "/my tools/mpicc",
            "cc -I/my own mpi/include -pthread -L/my own mpi/lib -lmpi",
        )
        .set("MPICC", "/my tools/mpicc");
    let three = (Machine::new()
        .mpi("/i", INTEL_MPI)
        .mpi("/m", MPICH)
        .mpi("/o", OPEN_MPI))
    .set("MPI_HOME", "/i")
    .set("CMAKE_PREFIX_PATH", "/o:/m");
    let uv = (Machine::new()
        .mpi("/cache/builds-v0/.tmp1", MPICH)
        .mpi("/venv", MPICH))
    .set("VIRTUAL_ENV", "/cache/builds-v0/.tmp1")
    .file("/venv/pyvenv.cfg", "")
    .on_path("/venv/bin");
    assert_snapshot!(report(
        &[Mpi],
        [
            (
                "Debian, both families, required",
                debian().set("ALCOLL_MPI", "on")
            ),
            ("MPICC picks one", debian().set("MPICC", "mpicc.mpich")),
            ("Fedora, no module loaded", fedora),
            ("Intel's wrapper without I_MPI_ROOT", intel),
            ("Cray", cray),
            ("Spectrum", spectrum),
            ("MVAPICH through pkg-config", mvapich),
            ("spaces that the wrapper does not quote", spaces),
            ("upstream's header is preferred", three.clone()),
            ("a list of homes", three.set("ALCOLL_MPI_HOME", "/i:/o")),
            ("uv's build environment is not kept", uv),
        ]
    ));
}

#[test]
fn the_standard_abi() {
    let header = |standard: u32| {
        format!(
            "#define MPI_VERSION {standard}\n#define MPI_ABI_VERSION 1\n#define MPI_ABI_SUBVERSION 0\n"
        )
    };
    let with = |machine: Machine, name: &str, standard| {
        (machine.file(format!("/m/include/{name}"), header(standard)))
            .plain_library("/m/lib", "libmpi_abi.so.1")
            .set("MPI_HOME", "/m")
    };
    let mpich = || Machine::new().mpi("/m", MPICH);
    assert_snapshot!(report(
        &[Mpi],
        [
            ("beside MPICH's own", with(mpich(), "mpi_abi.h", 5)),
            ("MPICH 4's draft", with(mpich(), "mpi_abi.h", 4)),
            ("alone", with(Machine::new(), "mpi.h", 5)),
        ]
    ));
}

#[test]
fn faults() {
    let stderr = [(
        "-show",
        Err("failed (exit status: 127): libopen-pal.so.40: cannot open"),
    )];
    let broken = || Machine::new().program("/usr/bin/mpicc", &stderr);
    let at = |machine: Machine| machine.set("ALCOLL_MPI_HOME", "/m");
    let sound = || Machine::new().mpi("/m", MPICH);
    assert_snapshot!(report(
        &[Mpi],
        [
            ("broken wrapper", broken()),
            (
                "the same, beside a launcher",
                broken().file("/usr/bin/mpiexec", "")
            ),
            (
                "the same, with its library",
                (broken().file("/usr/bin/mpiexec", "")).plain_library(LIB, "libmpi.so.40")
            ),
            ("the same, named", broken().set("MPICC", "mpicc")),
            (
                "a wrapper that is none",
                Machine::new().wrapper("/x/cc", "").set("MPICC", "/x/cc")
            ),
            (
                "run-time package only",
                at(sound().without("/m/include/mpi.h"))
            ),
            (
                "header of the other family",
                at(sound().file("/m/include/mpi.h", OPEN_MPI))
            ),
            (
                "unknown family",
                at(sound().file("/m/include/mpi.h", "#define MPI_VERSION 3\n"))
            ),
            (
                "one bad home of two",
                sound().set("ALCOLL_MPI_HOME", "/m:/gone")
            ),
            ("no such CC", at(sound()).set("CC", "icx")),
        ]
    ));
}
