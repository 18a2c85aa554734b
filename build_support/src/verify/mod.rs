//! Holds a linked plugin against its plan.

mod elf;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::plan::{ComponentName, LinkInput, Plugin, PluginName, Tool};
use elf::{Import, SharedObject};

/// The one symbol that a plugin exports.
pub(crate) const ENTRY: &str = "alcoll_plugin_entry";

/// Libraries that a compiler adds by itself, by the name before `.so`.
const RUNTIMES: &str = "libc libm libmvec libdl librt libpthread libgcc_s libatomic libstdc++ \
                        libc++ libc++abi libunwind libasan libtsan libubsan \
                        libnvc libnvcpumath libnvomp libnvhpcatm";

/// Checks the needed libraries, exported and undefined symbols, and rpaths of the shared object
/// at `file`. The error lists every way in which it differs from `plugin`.
pub fn verify(plugin: &Plugin, file: &Path) -> Result<(), Vec<String>> {
    let object = SharedObject::read(file).map_err(|fault| vec![fault])?;
    let faults = [
        exports(&object),
        needed(plugin, &object),
        imports(plugin, &object).unwrap_or_else(|fault| vec![fault]),
        rpaths(plugin, &object),
    ]
    .concat();
    if faults.is_empty() {
        Ok(())
    } else {
        Err(faults)
    }
}

fn exports(object: &SharedObject) -> Vec<String> {
    let mut faults = Vec::new();
    if !object.exports.contains(ENTRY) {
        faults.push(format!("it does not export {ENTRY}"));
    }
    let others: Vec<_> = object.exports.iter().filter(|n| *n != ENTRY).collect();
    if !others.is_empty() {
        faults.push(format!("it also exports {}", some_of(&others)));
    }
    faults
}

fn shared_inputs(plugin: &Plugin) -> impl Iterator<Item = (&PathBuf, &String)> {
    plugin.link.iter().filter_map(|input| match input {
        LinkInput::Shared { path, soname } => Some((path, soname)),
        _ => None,
    })
}

fn needed(plugin: &Plugin, object: &SharedObject) -> Vec<String> {
    let planned: Vec<_> = shared_inputs(plugin).map(|(_, soname)| soname).collect();
    let is_runtime = |soname: &str| {
        let stem = soname.split(".so").next().unwrap_or(soname);
        RUNTIMES.split(' ').any(|runtime| runtime == stem)
            || stem.starts_with("ld-")
            || stem.starts_with("libc.musl")
            || (stem == "libsycl" && matches!(plugin.tool, Tool::Cmake { sycl: true, .. }))
    };
    let missing = planned
        .iter()
        .filter(|soname| !object.needed.contains(soname))
        .map(|soname| format!("it is not linked to {soname}"));
    let surplus = object
        .needed
        .iter()
        .filter(|soname| !planned.contains(soname) && !is_runtime(soname))
        .map(|soname| format!("it needs {soname}, which the plan does not link"));
    missing.chain(surplus).collect()
}

/// Each vendor symbol left undefined must come from a shared library of the plan.
fn imports(plugin: &Plugin, object: &SharedObject) -> Result<Vec<String>, String> {
    let is_mpi = plugin.name.component() == ComponentName::Mpi;
    let providers: Vec<PathBuf> = if is_mpi {
        mpi_library(plugin).into_iter().collect()
    } else {
        shared_inputs(plugin)
            .map(|(path, _)| path.clone())
            .collect()
    };
    // The linker did not check the MPI plugin. Where libc has versions, whatever has none is MPI's.
    let unbound_is_vendor = is_mpi && object.imports.iter().any(|import| import.versioned);
    let is_vendor = |import: &&Import| {
        has_vendor_prefix(&import.name) || (unbound_is_vendor && !import.versioned && !import.weak)
    };
    let mut missing: BTreeSet<_> = (object.imports.iter().filter(is_vendor))
        .map(|import| &import.name)
        .collect();
    for provider in &providers {
        let exports = SharedObject::read(provider)?.exports;
        missing.retain(|name| !exports.contains(*name));
    }
    if missing.is_empty() {
        return Ok(Vec::new());
    }
    let names = some_of(&Vec::from_iter(missing));
    Ok(vec![match &providers[..] {
        [only] => format!("it uses {names}, which {} lacks", only.display()),
        _ => format!("it uses {names}, which no planned library defines"),
    }])
}

/// The plan lists no library that goes away with its build environment. A wheel's is beside its
/// headers.
fn mpi_library(plugin: &Plugin) -> Option<PathBuf> {
    plugin.libraries.first().cloned().or_else(|| {
        let prefix = plugin.include_dirs.first()?.parent()?;
        let name = match plugin.name {
            PluginName::MpiAbi => "lib/libmpi_abi.so",
            PluginName::MpiOpenmpi => "lib/libmpi.so.40",
            _ => "lib/libmpi.so.12",
        };
        Some(prefix.join(name)).filter(|path| path.is_file())
    })
}

fn has_vendor_prefix(name: &str) -> bool {
    const PREFIXES: [&str; 7] = [
        "MPI_", "PMPI_", "ompi_", "cuda", "__cuda", "nccl", "_ZN3ccl",
    ];
    let is_driver_call = name
        .strip_prefix("cu")
        .is_some_and(|rest| rest.starts_with(char::is_uppercase));
    is_driver_call || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Further rpaths may stand beside the planned ones: conda's and Spack's compilers add their own.
fn rpaths(plugin: &Plugin, object: &SharedObject) -> Vec<String> {
    let found: Vec<&Path> = object.rpaths.iter().map(Path::new).collect();
    let missing = plugin
        .rpaths
        .iter()
        .filter(|folder| !found.contains(&folder.as_path()))
        .map(|folder| format!("its rpath lacks {}", folder.display()));
    let harmful = found.iter().filter_map(|folder| {
        harm(folder).map(|what| format!("its rpath has {}, {what}", folder.display()))
    });
    missing.chain(harmful).collect()
}

fn harm(folder: &Path) -> Option<&'static str> {
    let parts: Vec<_> = folder.iter().map(|part| part.to_string_lossy()).collect();
    // As pip, `python -m build` and uv name their isolated environments.
    let is_temporary = parts.iter().any(|part| {
        ["pip-build-env-", "build-env-", "builds-v"]
            .iter()
            .any(|prefix| part.starts_with(prefix))
    });
    if folder.ends_with("stubs") {
        Some("a folder of stubs that would hide the real driver")
    } else if is_temporary {
        Some("which is removed after the build")
    } else {
        None
    }
}

fn some_of(names: &[&String]) -> String {
    const SHOWN: usize = 4;
    let shown: Vec<&str> = names.iter().take(SHOWN).map(|name| name.as_str()).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
