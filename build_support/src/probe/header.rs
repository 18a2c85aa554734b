//! Reads version macros from a header's text.
//!
//! The preprocessor would need a working compiler and the headers that this one includes, and a
//! probe must report a version where either is missing. Vendors define these macros as literals.

use crate::Version;

/// The first word of the first definition of `name`, without quotes.
pub(super) fn define<'a>(header: &'a str, name: &str) -> Option<&'a str> {
    header.match_indices(name).find_map(|(at, _)| {
        let start = header[..at].rfind('\n').map_or(0, |newline| newline + 1);
        let line = header[start..].lines().next()?.trim_start();
        let mut words = line.strip_prefix('#')?.split_whitespace();
        (words.next()? == "define" && words.next()? == name)
            .then(|| words.next().unwrap_or_default().trim_matches('"'))
    })
}

/// The version whose parts are the macros `names`.
pub(super) fn version(header: &str, names: &[&str]) -> Option<Version> {
    let parts = names.iter().map(|name| define(header, name)?.parse().ok());
    parts.collect::<Option<_>>().map(Version)
}
