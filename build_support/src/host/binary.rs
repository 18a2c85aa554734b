//! Reads shared libraries and archives. They reach hundreds of megabytes, so only the parts that
//! are asked for are read.

use std::fs::File;
use std::path::Path;

use object::read::archive::ArchiveFile;
use object::read::elf::{Dyn, FileHeader, SectionHeader};
use object::{LittleEndian as Little, ReadCache, ReadRef, StringTable, elf};

use super::Linkage;

type Header = elf::FileHeader64<Little>;

const MACHINE: Option<u16> = if cfg!(target_arch = "x86_64") {
    Some(elf::EM_X86_64)
} else if cfg!(target_arch = "aarch64") {
    Some(elf::EM_AARCH64)
} else {
    None
};

pub(super) fn linkage(path: &Path) -> Result<Linkage, String> {
    let file = File::open(path).map_err(|error| format!("cannot be read: {error}"))?;
    let data = &ReadCache::new(file);
    let header = Header::parse(data).map_err(|_| "is not a 64-bit ELF library")?;
    if MACHINE.is_some_and(|machine| machine != header.e_machine(Little)) {
        return Err("is built for another processor".to_owned());
    }
    dynamic_names(header, data).map_err(|error| format!("is damaged: {error}"))
}

fn dynamic_names<'a>(header: &Header, data: impl ReadRef<'a>) -> object::Result<Linkage> {
    let sections = header.sections(Little, data)?;
    let mut linkage = Linkage::default();
    let Some((entries, names)) = sections.dynamic(Little, data)? else {
        return Ok(linkage);
    };
    let names = sections.section(names)?.data(Little, data)?;
    let names = StringTable::new(names, 0, names.len() as u64);
    for entry in entries {
        let name = || Ok(String::from_utf8_lossy(entry.string(Little, names)?).into_owned());
        match entry.tag32(Little) {
            Some(elf::DT_SONAME) => linkage.soname = Some(name()?),
            Some(elf::DT_NEEDED) => linkage.needed.push(name()?),
            _ => {}
        }
    }
    Ok(linkage)
}

pub(super) fn strings(path: &Path, prefix: &str) -> Option<Vec<String>> {
    let data = &ReadCache::new(File::open(path).ok()?);
    let Ok(archive) = ArchiveFile::parse(data) else {
        return constants(data, prefix);
    };
    let members = archive.members().map_while(Result::ok);
    let found = members.filter_map(|member| {
        let (offset, size) = member.file_range();
        constants(data.range(offset, size), prefix)
    });
    Some(found.flatten().collect())
}

fn constants<'a>(data: impl ReadRef<'a>, prefix: &str) -> Option<Vec<String>> {
    let sections = Header::parse(data).ok()?.sections(Little, data).ok()?;
    let mut found = Vec::new();
    for section in sections.iter() {
        let name = sections.section_name(Little, section).ok()?;
        if !name.starts_with(b".rodata") {
            continue;
        }
        let text = String::from_utf8_lossy(section.data(Little, data).ok()?);
        for (start, _) in text.match_indices(prefix) {
            found.extend(text[start..].split(char::is_control).next().map(Into::into));
        }
    }
    Some(found)
}
