//! The major version of CUDA that a build is for, and what follows from it.

use super::toolkit::download;
use crate::plan::ComponentName;
use crate::probe::Toolkit;
use crate::remedy::{advise, rebuild_without};
use crate::settings::Want;
use crate::{Facts, Settings};

/// The major versions for which the build backend can download a compiler.
const ON_PYPI: [u32; 2] = [12, 13];

pub(super) struct Target {
    pub major: u32,
    /// The setting or the framework that calls for it.
    pub source: String,
    /// Whether a toolkit of an earlier major version will do.
    allows_older: bool,
}

impl Target {
    pub fn of(facts: &Facts, settings: &Settings) -> Option<Self> {
        let stated = settings.cuda_major.as_ref().map(|setting| Self {
            major: setting.value,
            source: setting.to_string(),
            allows_older: false,
        });
        stated.or_else(|| {
            let framework = facts.framework.as_ref()?;
            Some(Self {
                major: framework.cuda,
                source: format!("{framework} (in {})", framework.site.display()),
                allows_older: true,
            })
        })
    }

    /// Under an installer, which hides warnings, a build that has a target must have CUDA.
    pub fn demand(facts: &Facts, settings: &Settings) -> Option<Want> {
        let target = Self::of(facts, settings)?;
        (settings.under_installer && settings.cuda == Want::Auto)
            .then(|| Want::Required(format!("a build with {}", target.source)))
    }

    pub fn is_met_by(&self, toolkit: &Toolkit) -> bool {
        toolkit.version.major() == self.major
    }

    /// Why `toolkit` is not used. `has_better` says that one of the target's version can be.
    ///
    /// An older one runs on the framework's driver, but cannot share its NCCL. A newer one may not
    /// run at all.
    pub fn objection(&self, toolkit: &Toolkit, has_better: bool) -> Option<String> {
        let will_do = self.allows_older && !has_better && toolkit.version.major() < self.major;
        (!self.is_met_by(toolkit) && !will_do)
            .then(|| format!("it is CUDA {}, not {}", toolkit.version, self.major))
    }

    /// The warning for a build with a toolkit of another major version.
    pub fn mismatch(&self, toolkit: &Toolkit, settings: &Settings) -> Option<String> {
        (!self.is_met_by(toolkit)).then(|| {
            format!(
                "The plugins are built with CUDA {}, which does not match {}. {}",
                toolkit.version,
                self.source,
                self.remedy(settings)
            )
        })
    }

    /// Installs no wheel: a compiler's would replace those that the framework pins.
    pub fn remedy(&self, settings: &Settings) -> String {
        if ON_PYPI.contains(&self.major) {
            return download(settings);
        }
        let sentence = format!(
            "No compiler for CUDA {} can be downloaded. Set ALCOLL_CUDA_HOME to a toolkit of that \
             version, or build for the CPU",
            self.major
        );
        advise(&sentence, &[&rebuild_without(ComponentName::Cuda)])
    }
}
