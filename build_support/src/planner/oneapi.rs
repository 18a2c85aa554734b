//! Chooses icpx and oneCCL so that both use one SYCL runtime, and reports oneMKL.

use std::path::PathBuf;

use super::draft::{Draft, Refusal, choose, shared};
use super::oneapi_remedies::{self as remedies, check_release};
use crate::Failure;
use crate::plan::{ComponentName, Plugin, PluginName, Tool};
use crate::probe::{OneCcl, SyclCompiler, usable};

pub(super) fn plan(draft: &mut Draft) -> Result<(), Failure> {
    let sycl = plan_sycl(draft)?;
    plan_oneccl(draft, sycl)?;
    report_mkl(draft)
}

fn plan_sycl<'a>(draft: &mut Draft<'a>) -> Result<Option<&'a SyclCompiler>, Failure> {
    const NAME: ComponentName = ComponentName::Sycl;
    if draft.is_off(NAME) {
        return Ok(None);
    }
    let facts = draft.facts;
    // Of several compilers, the one to take is the one that oneCCL was built with.
    let working = || usable(&facts.oneccl).filter(|ccl| check_release(ccl).is_ok());
    let has_oneccl = |sycl: &SyclCompiler| working().any(|ccl| agree(ccl, sycl).is_ok());
    let follow_oneccl = usable(&facts.sycl).any(has_oneccl);
    let (chosen, tried) = choose(&facts.sycl, |sycl| {
        match follow_oneccl && !has_oneccl(sycl) {
            true => Err(format!(
                "there is no oneCCL for its {}",
                sycl.runtime.soname
            )),
            false => Ok(sycl),
        }
    });
    let Some(sycl) = chosen else {
        let refusal = Refusal::after_search("icpx", remedies::install_icpx(draft), tried);
        return draft.refuse(NAME, refusal).map(|()| None);
    };
    let version = Some(sycl.cxx.version.clone());
    let tool = match tool(draft, Some(sycl)) {
        Ok(tool) => tool,
        Err((reason, remedy)) => {
            let refusal = Refusal {
                reason,
                remedy,
                version,
                tried,
            };
            return draft.refuse(NAME, refusal).map(|()| None);
        }
    };
    let mut plugin = draft.plugin(PluginName::Sycl, tool);
    link_runtime(&mut plugin, sycl);
    plugin.libraries.push(sycl.runtime.path.clone());
    draft.add(plugin);
    draft.enable(
        NAME,
        version,
        [("runtime", sycl.runtime.soname.clone())],
        tried,
    );
    Ok(Some(sycl))
}

fn plan_oneccl(draft: &mut Draft, sycl: Option<&SyclCompiler>) -> Result<(), Failure> {
    const NAME: ComponentName = ComponentName::Oneccl;
    if draft.is_off(NAME) {
        return Ok(());
    }
    let findings = &draft.facts.oneccl;
    let judge = |ccl| {
        check_release(ccl)?;
        sycl.map_or(Ok(()), |sycl| agree(ccl, sycl)).map(|()| ccl)
    };
    let (chosen, tried) = choose(findings, judge);
    let Some(ccl) = chosen else {
        let remedy = remedies::install_oneccl(draft, sycl);
        let mut refusal = Refusal::after_search("oneCCL", remedy, tried);
        if let Some(ccl) = usable(findings).next() {
            let warning = format!("oneCCL is not built: {}.", refusal.reason);
            draft.plan.warnings.push(warning);
            refusal.version = Some(ccl.version.to_string());
        }
        return draft.refuse(NAME, refusal);
    };

    let memory = match (sycl, ccl.sycl_runtime()) {
        (Some(_), Some(_)) => "host and SYCL",
        (None, Some(_)) => "host only, because SYCL is not built",
        (_, None) => "host only, because this oneCCL is built without SYCL",
    };
    let sycl = sycl.filter(|_| ccl.sycl_runtime().is_some());
    let version = Some(ccl.version.to_string());
    let tool = match tool(draft, sycl) {
        Ok(tool) => tool,
        Err((reason, remedy)) => {
            return draft.refuse(
                NAME,
                Refusal {
                    reason,
                    remedy,
                    version,
                    tried,
                },
            );
        }
    };
    let mut plugin = draft.plugin(PluginName::Oneccl, tool);
    // The wheels put SYCL headers in the same folder, which would shadow the compiler's.
    plugin.late_include_dirs.push(ccl.include.clone());
    plugin.link.push(shared(&ccl.library));
    // Since 2021.17, part of the C++ API is in libccl.so.2. Releases of different years share
    // both names, so the loader tells their plugins apart by the SYCL runtime.
    let own = ccl.dependencies.iter().filter(|d| {
        d.soname.starts_with("libccl.") || (sycl.is_none() && d.soname.starts_with("libsycl."))
    });
    plugin.link.extend(own.map(shared));
    plugin.rpaths = ccl
        .dependencies
        .iter()
        .map(|d| d.dir().to_owned())
        .collect();
    plugin.rpaths.extend(ccl.transport_dirs.iter().cloned());
    if let Some(sycl) = sycl {
        link_runtime(&mut plugin, sycl);
    }
    plugin.libraries.push(ccl.library.path.clone());
    draft.add(plugin);
    draft.enable(NAME, version, [("memory", memory.to_owned())], tried);
    Ok(())
}

fn link_runtime(plugin: &mut Plugin, sycl: &SyclCompiler) {
    plugin.link.push(shared(&sycl.runtime));
    // icpx adds no run path.
    plugin.rpaths.extend(sycl.lib_dirs.iter().cloned());
    // An adapter has a RUNPATH, and so does not inherit ours. It finds what is loaded already.
    for library in &sycl.adapter_libraries {
        plugin.link.push(shared(library));
        plugin.rpaths.push(library.dir().to_owned());
    }
}

/// A queue of one SYCL runtime means nothing to another.
fn agree(ccl: &OneCcl, sycl: &SyclCompiler) -> Result<(), String> {
    match ccl.sycl_runtime() {
        Some(needed) if needed != sycl.runtime.soname => Err(format!(
            "oneCCL {} needs {needed}, and icpx {} has {}",
            ccl.version, sycl.cxx.version, sycl.runtime.soname
        )),
        _ => Ok(()),
    }
}

/// CMake with Intel's compilers or the system's. The error is a reason and a remedy.
fn tool(draft: &Draft, sycl: Option<&SyclCompiler>) -> Result<Tool, (String, String)> {
    let found = &draft.facts.compilers;
    let cmake: PathBuf = found
        .cmake
        .clone()
        .map_err(|why| (why, remedies::install_cmake()))?;
    let (c, cxx) = match sycl {
        Some(sycl) => (Ok(sycl.c.clone()), Ok(sycl.cxx.clone())),
        None => (found.c.clone(), found.cxx.clone()),
    };
    Ok(Tool::Cmake {
        cmake,
        c_compiler: c.map_err(|why| (why, remedies::install_cxx(draft)))?,
        cxx_compiler: cxx.map_err(|why| (why, remedies::install_cxx(draft)))?,
        sycl: sycl.is_some(),
    })
}

fn report_mkl(draft: &mut Draft) -> Result<(), Failure> {
    const NAME: ComponentName = ComponentName::Mkl;
    let (chosen, tried) = choose(&draft.facts.mkl, Ok);
    let Some(mkl) = chosen else {
        draft.refuse(NAME, Refusal::after_search("oneMKL", "", tried))?;
        // alcoll does not need it.
        (draft.plan.components.entry(NAME)).and_modify(|mkl| mkl.remedy = None);
        return Ok(());
    };
    let details = [("library", mkl.library.path.display().to_string())];
    draft.enable(
        NAME,
        mkl.version.as_ref().map(ToString::to_string),
        details,
        tried,
    );
    Ok(())
}
