//! Turns each panic into the trap in which it would end.
//!
//! In wasm a panic shows no message, yet the module has every message, every source location and
//! the code that would format them. Once nothing refers to those, they are in no part.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::Result;
use wasm_encoder::{CustomSection, Encode, Module, RawSection};
use wasmparser::{
    FunctionBody, KnownCustom, Name, Operator, Parser, Payload, RelocAddendKind, RelocSectionReader,
};

const UNREACHABLE: u8 = 0;

/// No instruction moves, so the other relocations stay right.
pub fn replace_panics(bytes: &[u8]) -> Result<Vec<u8>> {
    let payloads: Vec<Payload> = Parser::new(0).parse_all(bytes).collect::<Result<_, _>>()?;
    let panics = panicking_functions(&payloads)?;
    let (mut patched, mut is_patched) = (bytes.to_vec(), vec![false; bytes.len()]);
    for payload in &payloads {
        let Payload::CodeSectionEntry(body) = payload else { continue };
        for range in ways_to_panic(body, &panics)? {
            patched[range.clone()].fill(UNREACHABLE);
            is_patched[range].fill(true);
        }
    }

    let (mut module, mut code_start) = (Module::new(), 0);
    for payload in &payloads {
        if let Payload::CodeSectionStart { range, .. } = payload {
            code_start = range.start;
        }
        if let Payload::CustomSection(section) = payload
            && let (KnownCustom::Reloc(reader), "reloc.CODE") = (section.as_known(), section.name())
        {
            let data = relocations(&reader, &is_patched[code_start..])?.into();
            module.section(&CustomSection { name: section.name().into(), data });
        } else if let Some((id, range)) = payload.as_section() {
            module.section(&RawSection { id, data: &patched[range] });
        }
    }
    Ok(module.finish())
}

/// The standard library's, such as `panic_fmt` and `unwrap_failed`. Other functions that never
/// return throw an exception for JavaScript, which must stay.
fn panicking_functions(payloads: &[Payload]) -> Result<HashSet<u32>> {
    let mut panics = HashSet::new();
    for payload in payloads {
        let Payload::CustomSection(section) = payload else { continue };
        let KnownCustom::Name(names) = section.as_known() else { continue };
        for names in names {
            let Name::Function(functions) = names? else { continue };
            for function in functions {
                let function = function?;
                if ["panic", "_fail"].iter().any(|word| function.name.contains(word)) {
                    panics.insert(function.index);
                }
            }
        }
    }
    Ok(panics)
}

/// Each call of one of `panics` that does not return, with the straight code that leads up to it.
fn ways_to_panic(body: &FunctionBody, panics: &HashSet<u32>) -> Result<Vec<Range<usize>>> {
    use Operator::*;
    let mut reader = body.get_operators_reader()?;
    let (mut ways, mut start) = (Vec::new(), reader.original_position());
    while !reader.eof() {
        let (operator, end) = (reader.read()?, reader.original_position());
        match operator {
            Call { function_index } if panics.contains(&function_index) => {
                if reader.clone().read()? == Unreachable {
                    ways.push(start..end);
                }
            }
            Block { .. } | Loop { .. } | If { .. } | Else | End => {}
            Br { .. } | BrIf { .. } | BrTable { .. } | Return => {}
            Call { .. } | CallIndirect { .. } => {}
            _ => continue,
        }
        start = end;
    }
    Ok(ways)
}

/// The section again, without the entries for what was patched.
fn relocations(reader: &RelocSectionReader, is_patched: &[bool]) -> Result<Vec<u8>> {
    let mut entries: Vec<_> = reader.entries().into_iter().collect::<Result<_, _>>()?;
    entries.retain(|entry| !is_patched[entry.offset as usize]);
    let mut data = Vec::new();
    reader.section_index().encode(&mut data);
    entries.len().encode(&mut data);
    for entry in entries {
        data.push(entry.ty as u8);
        entry.offset.encode(&mut data);
        entry.index.encode(&mut data);
        if entry.ty.addend_kind() != RelocAddendKind::None {
            entry.addend.encode(&mut data);
        }
    }
    Ok(data)
}
