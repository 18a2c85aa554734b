//! Keeps the build machine's folders out of a wheel that is for other machines.

use std::path::Path;

use serde_json::Value;

use crate::Plan;

/// The plan with its versions and choices, but with no place to look for a library: on another
/// machine, anyone may own that folder.
pub(super) fn without_folders(plan: &Plan) -> Plan {
    let mut plan = plan.clone();
    // They are about this machine.
    plan.warnings = Vec::from_iter(plan.plugins.iter().flat_map(|it| it.warnings.clone()));
    plan.settings.clear();
    plan.source = None;
    for component in plan.components.values_mut() {
        let searched = !std::mem::take(&mut component.tried).is_empty();
        let is_local = |label: &str, text: &str| label == "framework" || text.contains('/');
        (component.details).retain(|label, text| !is_local(label, text));
        if component.enabled {
            component.reason = "found where this wheel was built".to_owned();
        } else if searched || component.reason.contains('/') {
            component.reason = "this wheel was built without it".to_owned();
        }
        component.remedy.take_if(|remedy| remedy.contains("=/"));
    }
    for plugin in &mut plan.plugins {
        plugin.include_dirs.clear();
        plugin.late_include_dirs.clear();
        plugin.libraries.clear();
    }
    let mut json = serde_json::to_value(plan).expect("probes keep only paths that are UTF-8");
    keep_file_names(&mut json);
    serde_json::from_value(json).expect("only texts were changed")
}

/// Leaves the last name of each path, also in a flag such as `--sysroot=/path` or `-I/path`.
fn keep_file_names(json: &mut Value) {
    match json {
        Value::Object(fields) => fields.values_mut().for_each(keep_file_names),
        Value::Array(items) => items.iter_mut().for_each(keep_file_names),
        Value::String(text) if text.starts_with(['/', '-']) => {
            if let Some(at) = text.find('/') {
                let name = Path::new(&text[at..]).file_name().unwrap_or_default();
                *text = format!("{}{}", &text[..at], name.display());
            }
        }
        _ => {}
    }
}
