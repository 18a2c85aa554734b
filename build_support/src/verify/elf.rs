//! What the dynamic linker will see of a shared object.

use std::collections::BTreeSet;
use std::error::Error;
use std::fs::File;
use std::path::Path;

use object::elf::{self, FileHeader64};
use object::read::elf::{Dyn, FileHeader, SectionHeader, Sym};
use object::{Endianness, ReadCache, StringTable};

/// A symbol that another object must define.
pub(super) struct Import {
    pub name: String,
    pub weak: bool,
    /// Whether the linker bound it to a version of a library that it saw.
    pub versioned: bool,
}

#[derive(Default)]
pub(super) struct SharedObject {
    pub needed: Vec<String>,
    pub rpaths: Vec<String>,
    pub imports: Vec<Import>,
    pub exports: BTreeSet<String>,
}

impl SharedObject {
    pub fn read(path: &Path) -> Result<Self, String> {
        Self::parse(path).map_err(|error| format!("{} is unreadable: {error}", path.display()))
    }

    fn parse(path: &Path) -> Result<Self, Box<dyn Error>> {
        // Vendor libraries run to hundreds of megabytes, so only the tables are read.
        let data = &ReadCache::new(File::open(path)?);
        let header = FileHeader64::<Endianness>::parse(data)?;
        let endian = header.endian()?;
        let sections = header.sections(endian, data)?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let mut found = Self::default();

        let (entries, link) = sections
            .dynamic(endian, data)?
            .ok_or("it is not a shared object")?;
        let bytes = sections.section(link)?.data(endian, data)?;
        // The dynamic entries and the dynamic symbols share this table.
        let strings = StringTable::new(bytes, 0, bytes.len() as u64);
        for entry in entries {
            match entry.tag32(endian) {
                Some(elf::DT_NEEDED) => found.needed.push(text(entry.string(endian, strings)?)),
                Some(elf::DT_RPATH | elf::DT_RUNPATH) => {
                    let list = text(entry.string(endian, strings)?);
                    found.rpaths.extend(list.split(':').map(str::to_owned));
                }
                _ => {}
            }
        }

        let symbols = sections.symbols(endian, data, elf::SHT_DYNSYM)?;
        let versions = sections.versions(endian, data)?.unwrap_or_default();
        for (index, symbol) in symbols.enumerate() {
            if symbol.is_local() {
                continue;
            }
            let name = text(symbol.name(endian, strings)?);
            if symbol.is_undefined(endian) {
                let version = versions.version_index(endian, index);
                found.imports.push(Import {
                    name,
                    weak: symbol.is_weak(),
                    versioned: !version.is_local() && !version.is_global(),
                });
            } else {
                found.exports.insert(name);
            }
        }
        Ok(found)
    }
}
