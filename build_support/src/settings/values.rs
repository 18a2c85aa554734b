//! The values that settings take. Each error says what is valid.

use std::path::PathBuf;

use super::Link;

pub(super) fn on_or_off(text: &str) -> Result<bool, String> {
    let value = switch(text).ok().flatten();
    value.ok_or_else(|| "Use on or off.".to_owned())
}

pub(super) fn switch(text: &str) -> Result<Option<bool>, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "auto" => Ok(None),
        "on" => Ok(Some(true)),
        "off" => Ok(Some(false)),
        _ => Err("Use auto, on or off.".to_owned()),
    }
}

pub(super) fn cuda_major(text: &str) -> Result<u32, String> {
    match text.trim() {
        "12" => Ok(12),
        "13" => Ok(13),
        _ => Err("Use 12 or 13.".to_owned()),
    }
}

pub(super) fn link(text: &str) -> Result<Link, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "static" => Ok(Link::Static),
        "shared" | "dynamic" => Ok(Link::Shared),
        _ => Err("Use static or shared (dynamic means shared).".to_owned()),
    }
}

pub(super) fn link_or_auto(text: &str) -> Result<Option<Link>, String> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let valid = "Use auto, static or shared (dynamic means shared).";
    link(text).map(Some).map_err(|_| valid.to_owned())
}

pub(super) fn path(text: &str) -> Result<PathBuf, String> {
    if text.starts_with('/') {
        Ok(PathBuf::from(text).components().collect())
    } else {
        Err("Give an absolute path: the build does not run in the current folder.".to_owned())
    }
}

pub(super) fn paths(text: &str) -> Result<Vec<PathBuf>, String> {
    // An empty variable leaves `a::b`.
    let entries = Vec::from_iter(text.split(':').filter(|entry| !entry.is_empty()));
    match entries.is_empty() {
        true => Err("List at least one folder.".to_owned()),
        false => entries.into_iter().map(path).collect(),
    }
}
