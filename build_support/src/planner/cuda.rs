//! Chooses the CUDA toolkit that best fits the framework, the driver and an NCCL.

use super::draft::{Draft, Refusal, choose, forms};
use super::target::Target;
use super::toolkit::{Cuda, Obstacle, download, fit, supported};
use super::{architectures, nccl};
use crate::plan::{Attempt, ComponentName, LinkInput, PluginName};
use crate::probe::{Driver, Toolkit, usable};
use crate::remedy::{advise, rebuild_with};
use crate::{Facts, Failure, Settings};

const NAME: ComponentName = ComponentName::Cuda;

pub(super) fn plan<'a>(draft: &mut Draft<'a>) -> Result<Option<Cuda<'a>>, Failure> {
    if draft.is_off(NAME) {
        return Ok(None);
    }
    let (facts, settings) = (draft.facts, draft.settings);
    let fit = |toolkit: &'a Toolkit| fit(toolkit, facts, settings);
    let target = Target::of(facts, settings);
    // A toolkit that the user names is used whatever its version.
    let is_named = settings.cuda_home.is_some() || settings.nvcc.is_some();
    let objection = |toolkit: &Toolkit| {
        let target = target.as_ref().filter(|_| !is_named)?;
        let has_better = usable(&facts.cuda).any(|t| target.is_met_by(t) && fit(t).is_ok());
        target.objection(toolkit, has_better)
    };
    let candidates = || usable(&facts.cuda).filter(|toolkit| objection(toolkit).is_none());
    let flaws = |toolkit: &Toolkit| flaws(toolkit, facts, settings);
    let weight = |toolkit: &Toolkit| flaws(toolkit).map(|flaw| flaw.is_some());
    let least = candidates().filter(|t| fit(t).is_ok()).map(weight).min();
    let (chosen, tried) = choose(&facts.cuda, |toolkit| {
        objection(toolkit).map_or(Ok(()), Err)?;
        let cuda = fit(toolkit).map_err(|obstacle| obstacle.reason)?;
        let mut own = flaws(toolkit).into_iter().zip(least.unwrap_or_default());
        match own.find_map(|(flaw, is_shared)| flaw.filter(|_| !is_shared)) {
            Some(flaw) => Err(flaw),
            None => Ok(cuda),
        }
    });
    match &chosen {
        Some(cuda) => accept(draft, cuda, target, tried),
        None => {
            let nearest = candidates().find_map(|toolkit| Some((toolkit, fit(toolkit).err()?)));
            refuse(draft, target.as_ref(), nearest, tried)?;
        }
    }
    if let Some(component) = draft.plan.components.get_mut(&NAME) {
        let driver = describe(&facts.driver).filter(|_| !settings.portable);
        (component.details).extend(driver.map(|text| ("driver".to_owned(), text)));
    }
    Ok(chosen)
}

/// What speaks against a toolkit that could be used, gravest first.
fn flaws(toolkit: &Toolkit, facts: &Facts, settings: &Settings) -> [Option<String>; 3] {
    let major = toolkit.version.major();
    let driver = (facts.driver.is_too_old_for(major))
        .map(|file| format!("the driver {} does not run CUDA {major}", file.display()));
    let has_nccl = usable(&facts.nccl).any(|it| nccl::fit(it, toolkit, settings).is_ok());
    let nccl = (!has_nccl).then(|| format!("there is no NCCL for CUDA {major}"));
    let gpus = architectures::none_known(toolkit, settings);
    match settings.nccl.is_required() {
        true => [nccl, driver, gpus],
        false => [driver, gpus, nccl],
    }
}

fn accept(draft: &mut Draft, cuda: &Cuda, target: Option<Target>, tried: Vec<Attempt>) {
    let (facts, settings, toolkit) = (draft.facts, draft.settings, cuda.toolkit);
    let mut plugin = cuda.plugin(draft, PluginName::Cuda, None);
    if let LinkInput::Shared { path, .. } = &cuda.cudart {
        plugin.libraries.push(path.clone());
    }
    // Not the plugin's warnings: the wheel may be meant for another machine.
    let warnings = [
        old_driver(toolkit, facts, settings),
        target.and_then(|target| target.mismatch(toolkit, settings)),
        architectures::left_out(toolkit, settings),
    ];
    draft.plan.warnings.extend(warnings.into_iter().flatten());
    draft.add(plugin);

    let link = match cuda.is_cudart_shared() {
        true => "shared",
        false => "static",
    };
    let (archive, library) = (&toolkit.cudart_static, &toolkit.cudart_shared);
    let mut details = vec![
        ("cudart link", link.to_owned()),
        ("cudart forms", forms(archive.is_some(), library.is_some())),
        ("driver", "none; the build needs none".to_owned()),
        ("home", toolkit.root.display().to_string()),
    ];
    let first_host = facts.compilers.cuda_hosts.first();
    if let Some(Err(why)) = first_host.map(|host| supported(toolkit, host)) {
        details.push(("passed over", why));
    }
    details.extend((facts.framework.iter()).map(|found| ("framework", found.to_string())));
    draft.enable(NAME, Some(toolkit.version.to_string()), details, tried);
}

/// Records or fails with why there is no toolkit. `nearest` is the first that had a chance.
fn refuse(
    draft: &mut Draft,
    target: Option<&Target>,
    nearest: Option<(&Toolkit, Obstacle)>,
    tried: Vec<Attempt>,
) -> Result<(), Failure> {
    let settings = draft.settings;
    let remedy = target.map_or_else(|| download(settings), |target| target.remedy(settings));
    let mut refusal = Refusal::after_search("CUDA toolkit", remedy, tried);
    let has_only_a_driver = nearest.is_none() && draft.facts.driver.library.is_some();
    if let Some((toolkit, obstacle)) = nearest {
        refusal.reason = obstacle.reason;
        refusal.remedy = obstacle.remedy;
        refusal.version = Some(toolkit.version.to_string());
        if let Some(setting) = obstacle.setting {
            return Err(Failure {
                cause: format!("{setting} cannot be met: {}.", refusal.reason),
                tried: refusal.tried,
                remedy: refusal.remedy,
            });
        }
    }
    let Refusal { reason, remedy, .. } = &mut refusal;
    let warning = match target {
        Some(Target { source, .. }) => Some(format!(
            "CUDA support is not built, although {source} calls for it: {reason}. {remedy}"
        )),
        None => has_only_a_driver.then(|| {
            format!(
                "This machine has an NVIDIA driver, but CUDA support is not built: {reason}. \
                 {remedy}"
            )
        }),
    };
    if target.is_some() && settings.cuda.is_required() {
        remedy.insert_str(0, "ALCOLL_CUDA=off builds without GPU support. ");
    }
    draft.plan.warnings.extend(warning);
    draft.refuse(NAME, refusal)
}

fn old_driver(toolkit: &Toolkit, facts: &Facts, settings: &Settings) -> Option<String> {
    let major = toolkit.version.major();
    let driver = facts.driver.is_too_old_for(major)?;
    let cause = format!(
        "The driver {} is too old for {}: CUDA {major} needs driver {} or later.",
        driver.display(),
        toolkit.compiler.path().display(),
        Driver::oldest_for(major)?
    );
    let newest = facts.driver.newest_cuda();
    let remedy = match &facts.framework {
        Some(framework) if Some(framework.cuda) > newest => {
            format!("Update the driver, which {framework} cannot use either.")
        }
        _ if newest != Some(12) => "Update the driver.".to_owned(),
        _ => {
            let step = rebuild_with(NAME, settings, &[("ALCOLL_CUDA_MAJOR", "12")]);
            advise("To run on this machine, build for CUDA 12", &[&step])
        }
    };
    Some(format!("{cause} {remedy}"))
}

/// The build backend reads the version here, to download a compiler that suits the driver.
fn describe(driver: &Driver) -> Option<String> {
    let Some(library) = &driver.library else {
        let stubs = driver.stub_dirs.first()?.display();
        return Some(format!("none; libcuda.so.1 in {stubs} is a stub"));
    };
    let limit = (driver.newest_cuda()).map(|major| format!(", up to CUDA {major}"));
    Some(format!(
        "{}{}",
        library.display(),
        limit.unwrap_or_default()
    ))
}
