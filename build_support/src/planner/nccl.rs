//! Chooses NCCL and the form in which it is linked.

use super::draft::{Draft, Refusal, attempts, choose, forms, shared};
use super::target::Target;
use super::toolkit::Cuda;
use crate::plan::{ComponentName, LinkInput, PluginName};
use crate::probe::{Nccl, NcclBuild, Toolkit, usable};
use crate::remedy::{advise, lifted, rebuild, rebuild_with};
use crate::settings::Link;
use crate::{Facts, Failure, Settings};

/// The first whose header has all that the plugin uses.
const OLDEST: (u32, u32) = (2, 14);

const STUB_WARNING: &str = "Static NCCL is linked with shared cudart. Since 2.12, static NCCL has \
    weak stand-ins for some cudart functions, which hide the shared ones, so collectives can fail \
    with \"CUDA driver is a stub library\". Link both statically:\n  \
    ALCOLL_CUDART_LINK=static pip install .";

pub(super) fn plan(draft: &mut Draft, cuda: Option<&Cuda>) -> Result<(), Failure> {
    const NAME: ComponentName = ComponentName::Nccl;
    if draft.is_off(NAME) {
        return Ok(());
    }
    let (findings, settings) = (&draft.facts.nccl, draft.settings);
    let version = usable(findings).next().map(|nccl| nccl.version.to_string());
    let Some(cuda) = cuda else {
        let reason = "it needs CUDA, which is not built".to_owned();
        let tried = attempts(findings, |nccl| Err(format!("{} needs CUDA", title(nccl))));
        let step = rebuild_with(ComponentName::Cuda, settings, &[]);
        let remedy = advise("Build with CUDA", &[&step]);
        return draft.refuse(
            NAME,
            Refusal {
                reason,
                remedy,
                version,
                tried,
            },
        );
    };

    let toolkit = cuda.toolkit;
    let (chosen, tried) = choose(findings, |nccl| Ok((nccl, fit(nccl, toolkit, settings)?)));
    let Some((nccl, input)) = chosen else {
        let remedy = remedy(toolkit, draft.facts, settings);
        let refusal = Refusal {
            version,
            ..Refusal::after_search("NCCL", remedy, tried)
        };
        // Beside another CUDA's framework, the toolkit has been warned about.
        let framework = draft.facts.framework.as_ref();
        if framework.is_some_and(|framework| framework.cuda == toolkit.version.major()) {
            let Refusal { reason, remedy, .. } = &refusal;
            draft.plan.warnings.push(format!(
                "NCCL support is not built, so CUDA tensors go through host memory: {reason}. \
                 {remedy}"
            ));
        }
        // A link form is a demand on an NCCL that would otherwise be used, not a demand for NCCL.
        let otherwise = usable(findings).any(|nccl| fit_as(nccl, toolkit, None).is_ok());
        return match settings.nccl_link.as_ref().filter(|_| otherwise) {
            Some(setting) => Err(refusal.into_failure(&setting.to_string(), NAME)),
            None => draft.refuse(NAME, refusal),
        };
    };

    let is_static = matches!(input, LinkInput::Static { .. });
    let mut plugin = cuda.plugin(draft, PluginName::Nccl, Some(input));
    // An installer would hide the warning that it did not compile.
    plugin.required |= settings.under_installer && Target::of(draft.facts, settings).is_some();
    // First, because people copy NCCL's header into the toolkit and forget it there.
    plugin.include_dirs.insert(0, nccl.include.clone());
    if is_static {
        plugin.link.push(LinkInput::System {
            name: "stdc++".into(),
        });
        plugin
            .warnings
            .extend(cuda.is_cudart_shared().then(|| STUB_WARNING.to_owned()));
    } else {
        // The others matter where the chosen one goes away with its build environment.
        for other in [nccl].into_iter().chain(usable(findings)) {
            if let Ok(LinkInput::Shared { path, .. }) = fit_as(other, toolkit, Some(Link::Shared)) {
                plugin.libraries.push(path);
            }
        }
    }
    draft.add(plugin);
    let details = [
        ("version code", nccl.code().to_string()),
        (
            "link",
            if is_static { "static" } else { "shared" }.to_owned(),
        ),
        (
            "forms",
            forms(nccl.archive.is_some(), nccl.shared.is_some()),
        ),
    ];
    draft.enable(NAME, Some(nccl.version.to_string()), details, tried);
    Ok(())
}

/// The library of `nccl` to link with `toolkit`, or why there is none.
pub(super) fn fit(
    nccl: &Nccl,
    toolkit: &Toolkit,
    settings: &Settings,
) -> Result<LinkInput, String> {
    fit_as(
        nccl,
        toolkit,
        settings.nccl_link.as_ref().map(|set| set.value),
    )
}

fn fit_as(nccl: &Nccl, toolkit: &Toolkit, link: Option<Link>) -> Result<LinkInput, String> {
    let title = title(nccl);
    if nccl.version.release() < OLDEST {
        return Err(format!("{title} is older than {}.{}", OLDEST.0, OLDEST.1));
    }
    let check = |name: &str, build: &NcclBuild| {
        if let Some(version) = build.version.as_ref().filter(|&v| *v != nccl.version) {
            return Err(format!("nccl.h is that of {title} but {name} is {version}"));
        }
        match build
            .cuda
            .as_ref()
            .filter(|v| v.major() != toolkit.version.major())
        {
            Some(cuda) => Err(format!(
                "{title} is built for CUDA {cuda} but {} is {}",
                toolkit.compiler.name(),
                toolkit.version
            )),
            None => Ok(()),
        }
    };
    let library = (nccl.shared.as_ref())
        .map(|(library, build)| check("libnccl.so.2", build).map(|()| shared(library)));
    let archive = nccl.archive.as_ref().map(|(path, build)| {
        check("libnccl_static.a", build).map(|()| LinkInput::Static { path: path.clone() })
    });
    let (found, missing) = match link {
        Some(Link::Shared) => (library, "libnccl.so.2"),
        Some(Link::Static) => (archive, "libnccl_static.a"),
        // Shared, so that one copy serves both us and torch.
        None => (library.or(archive), "library"),
    };
    found.unwrap_or_else(|| Err(format!("{title} has no {missing}")))
}

fn title(nccl: &Nccl) -> String {
    format!("NCCL {} ({})", nccl.version, nccl.code())
}

/// Installs no NCCL wheel beside another: it would overwrite the one that a framework needs.
fn remedy(toolkit: &Toolkit, facts: &Facts, settings: &Settings) -> String {
    let link = settings.nccl_link.as_ref();
    let link = link.map(|setting| (setting.variable, "auto"));
    let is_otherwise_fit = |nccl| fit_as(nccl, toolkit, None).is_ok();
    if let Some(link) = link.filter(|_| usable(&facts.nccl).any(is_otherwise_fit)) {
        let sentence = "Only NVIDIA's deb, rpm and tar packages have both forms. Link the one \
                        that is here";
        return advise(sentence, &[&rebuild(&[link])]);
    }
    let (built, wheel) = (toolkit.version.major(), facts.packages.nccl_wheel);
    let framework = facts.framework.as_ref().map(|framework| framework.cuda);
    let major = framework.or(wheel).unwrap_or(built);
    let (install, stated) = (
        format!("pip install nvidia-nccl-cu{major}"),
        major.to_string(),
    );
    let mut changes = Vec::from_iter(link);
    if major != built {
        changes.extend(lifted(ComponentName::Cuda, settings));
        changes.push(("ALCOLL_CUDA_MAJOR", &stated));
    }
    let build = rebuild_with(ComponentName::Nccl, settings, &changes);
    match wheel {
        Some(_) => advise("Build for the NCCL of this environment", &[&build]),
        None => advise(
            &format!("Set ALCOLL_NCCL_HOME to an NCCL for CUDA {major}, or install one"),
            &[&install, &build],
        ),
    }
}
