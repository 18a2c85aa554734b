//! The files that each vendor's packages install, as far as the probes care.

use crate::machine::Machine;

pub const SITE: &str = "/venv/lib/python3.12/site-packages";

pub const OPEN_MPI: &str = "#define OMPI_MAJOR_VERSION 4\n#define OMPI_MINOR_VERSION 1\n\
    #define OMPI_RELEASE_VERSION 4\n#define OPEN_MPI 1\n";
pub const MPICH: &str = "/* MPICH_VERSION is a string. */\n#define MPICH_VERSION \"4.0.2\"\n";
pub const INTEL_MPI: &str =
    "#define MPICH_VERSION \"3.4a2\"\n#define I_MPI_VERSION \"2021.17.2\"\n";

impl Machine {
    pub fn gcc(self, path: &str, version: &str) -> Self {
        let banner = format!("gcc (Debian 9.9.9-1) {version}\nFree Software Foundation, Inc.\n");
        self.program(path, &[("--version", Ok(&banner))])
    }

    pub fn cmake(self) -> Self {
        self.program(
            "/usr/bin/cmake",
            &[("--version", Ok("cmake version 3.25.1"))],
        )
    }

    /// The Python of the build, with its `sys.prefix` and the one package folder on its path.
    pub fn python(self, prefix: &str, site: &str) -> Self {
        let (path, report) = (
            format!("{prefix}/bin/python"),
            format!("{prefix}\n\n{site}\n"),
        );
        let machine = self.program(&path, &[("-c", Ok(&report))]);
        machine.set("PYO3_PYTHON", &path)
    }

    pub fn venv(self) -> Self {
        self.python("/venv", SITE).file("/venv/pyvenv.cfg", "")
    }

    /// A venv in which Python finds this framework. `nccl` is the build of its NCCL wheel.
    pub fn framework(self, name: &str, cuda: u32, nccl: Option<&str>) -> Self {
        let home = format!("{SITE}/nvidia/nccl");
        let found = serde_json::json!({
            "name": name, "version": "1.0", "cuda": cuda, "site": SITE, "nccl": nccl.map(|_| &home),
        });
        let (found, paths) = (found.to_string(), format!("/venv\n\n{SITE}\n"));
        let replies = [("-P", Ok(&*found)), ("-c", Ok(&*paths))];
        let machine = self.venv().program("/venv/bin/python", &replies);
        nccl.into_iter()
            .fold(machine, |machine, build| machine.nccl(&home, build))
    }

    /// The wheels that make a CUDA 12 toolkit without nvcc.
    pub fn nvrtc_wheels(self, site: &str, release: &str) -> Self {
        let at = |path: &str| format!("{site}/nvidia/{path}");
        self.cudart(
            &at("cuda_runtime/include"),
            &at("cuda_runtime/lib"),
            release,
        )
        .file(at("cuda_nvcc/include/crt/host_config.h"), "")
        .file(at("cuda_cccl/include/nv/target"), "")
        .file(at("cuda_nvrtc/include/nvrtc.h"), "")
        .plain_library(&at("cuda_nvrtc/lib"), "libnvrtc.so.12")
        .file(at("nvfatbin/include/nvFatbin.h"), "")
        .plain_library(&at("nvfatbin/lib"), "libnvfatbin.so.12")
    }

    pub fn nvcc(self, path: &str, release: &str) -> Self {
        let banner = format!("Cuda compilation tools, release {release}, V{release}.88\n");
        let list = match release.starts_with("13") {
            true => "compute_75\ncompute_80\ncompute_86\ncompute_90\ncompute_100\ncompute_120\n",
            false => "compute_60\ncompute_70\ncompute_75\ncompute_80\ncompute_86\ncompute_90\n",
        };
        self.program(
            path,
            &[("--version", Ok(&banner)), ("--list-gpu-arch", Ok(list))],
        )
    }

    pub fn cudart(self, include: &str, lib: &str, release: &str) -> Self {
        let (major, minor) = release.split_once('.').unwrap();
        let api = format!("#define CUDART_VERSION  {major}0{minor}0\n");
        let limits = "#error -- gcc versions later than 13 are not supported!\n\
            #error -- clang version must be less than 18 and greater than 3.2 .\n";
        self.file(format!("{include}/cuda_runtime_api.h"), api)
            .file(format!("{include}/crt/host_config.h"), limits)
            .archive(format!("{lib}/libcudart_static.a"), "")
            .plain_library(lib, &format!("libcudart.so.{major}"))
    }

    /// A toolkit with plain `bin`, `include` and `lib`, as in the wheels.
    pub fn toolkit(self, root: &str, release: &str) -> Self {
        let machine = self.nvcc(&format!("{root}/bin/nvcc"), release);
        machine.cudart(&format!("{root}/include"), &format!("{root}/lib"), release)
    }

    /// A toolkit with `targets`, as from NVIDIA's installers and conda.
    pub fn toolkit_with_targets(self, root: &str, target: &str, release: &str) -> Self {
        let dir = format!("{root}/targets/{target}-linux");
        self.nvcc(&format!("{root}/bin/nvcc"), release)
            .cudart(&format!("{dir}/include"), &format!("{dir}/lib"), release)
            .library(
                format!("{dir}/lib/stubs/libcuda.so"),
                "libcuda.so.1",
                &[],
                "",
            )
    }

    pub fn driver(self, version: &str) -> Self {
        let (dir, file) = ("/usr/lib/x86_64-linux-gnu", format!("libcuda.so.{version}"));
        self.library(format!("{dir}/{file}"), "libcuda.so.1", &[], "")
            .link(format!("{dir}/libcuda.so.1"), &file)
    }

    pub fn nccl_header(self, dir: &str, version: &str) -> Self {
        let parts = ["MAJOR", "MINOR", "PATCH"]
            .into_iter()
            .zip(version.split('.'));
        let lines = parts.map(|(name, part)| format!("#define NCCL_{name} {part}\n"));
        self.file(format!("{dir}/nccl.h"), lines.collect::<String>())
    }

    /// `build` is as in NCCL's banner: `2.28.9+cuda13.0`.
    pub fn nccl_shared(self, dir: &str, build: &str) -> Self {
        let banner = format!("NCCL version {build}");
        self.library(format!("{dir}/libnccl.so.2"), "libnccl.so.2", &[], &banner)
    }

    pub fn nccl_static(self, dir: &str, build: &str) -> Self {
        self.archive(
            format!("{dir}/libnccl_static.a"),
            &format!("NCCL version {build}"),
        )
    }

    pub fn nccl(self, root: &str, build: &str) -> Self {
        let (version, _) = build.split_once('+').unwrap();
        let machine = self.nccl_header(&format!("{root}/include"), version);
        machine.nccl_shared(&format!("{root}/lib"), build)
    }

    pub fn mpi(self, root: &str, header: &str) -> Self {
        let soname = if header == OPEN_MPI {
            "libmpi.so.40"
        } else {
            "libmpi.so.12"
        };
        self.file(format!("{root}/include/mpi.h"), header)
            .file(format!("{root}/lib/libmpi.so"), format!("INPUT({soname})"))
            .plain_library(&format!("{root}/lib"), soname)
    }

    pub fn wrapper(self, path: &str, line: &str) -> Self {
        self.program(path, &[("-show", Ok(line))])
    }

    pub fn icpx(self, root: &str, version: &str, runtime: &str) -> Self {
        let banner = format!("Intel(R) oneAPI DPC++/C++ Compiler {version} ({version}.20260112)\n");
        self.program(format!("{root}/bin/icpx"), &[("--version", Ok(&banner))])
            .program(format!("{root}/bin/icx"), &[("--version", Ok(&banner))])
            .plain_library(&format!("{root}/lib"), runtime)
    }

    pub fn oneccl(self, include: &str, lib: &str, needed: &[&str]) -> Self {
        self.oneccl_headers(include, [2021, 17, 2])
            .oneccl_library(lib, "2021.17.2", needed)
    }

    pub fn oneccl_headers(self, include: &str, [major, minor, update]: [u32; 3]) -> Self {
        let config = format!(
            "#define CCL_MAJOR_VERSION {major}\n#define CCL_MINOR_VERSION {minor}\n\
             #define CCL_UPDATE_VERSION {update}\n"
        );
        self.file(format!("{include}/oneapi/ccl.hpp"), "")
            .file(format!("{include}/oneapi/ccl/config.h"), config)
    }

    pub fn oneccl_library(self, lib: &str, version: &str, needed: &[&str]) -> Self {
        let product = format!("Gold-{version} 2025-12-23T 15:18:49Z (HEAD/b9deca8)");
        self.library(
            format!("{lib}/libccl.so.1"),
            "libccl.so.1",
            needed,
            &product,
        )
    }
}
