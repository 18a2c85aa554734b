//! What a library's file defines. It is read and not loaded, since loading cannot be undone.

use std::fs::File;
use std::path::Path;

use object::elf::{FileHeader64, SHT_DYNSYM};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{Endianness, ReadCache, StringTable};

/// False for a file that is no 64-bit shared library, such as a linker script.
pub(super) fn defines_all(path: &Path, names: &[&str]) -> bool {
    let read = || {
        let data = &ReadCache::new(File::open(path).ok()?);
        let header = FileHeader64::<Endianness>::parse(data).ok()?;
        let endian = header.endian().ok()?;
        let sections = header.sections(endian, data).ok()?;
        let symbols = sections.symbols(endian, data, SHT_DYNSYM).ok()?;
        // In one read, and not one for each name.
        let section = sections.section(symbols.string_section()).ok()?;
        let bytes = section.data(endian, data).ok()?;
        let strings = StringTable::new(bytes, 0, bytes.len() as u64);
        let defines = |name: &&str| {
            let mut defined = symbols.iter().filter(|it| !it.is_undefined(endian));
            defined.any(|it| it.name(endian, strings) == Ok(name.as_bytes()))
        };
        Some(names.iter().all(defines))
    };
    path.is_file() && read().unwrap_or(false)
}
