//! Joins modules that came from one split, and so have the same types, memory, table and stack.

use std::collections::HashMap;
use std::convert::Infallible;

use anyhow::Result;
use wasm_encoder::reencode::{Error, Reencode};
use wasm_encoder::{CodeSection, DataSection, ElementSection, FunctionSection, Module, RawSection};
use wasmparser::{ElementItems, ElementKind, FunctionBody, Operator, Parser, Payload, TypeRef};

/// Only the first module may import functions or have exports, and it must import all that any does.
pub fn merge(modules: &[Vec<u8>]) -> Result<Vec<u8>> {
    let parse = |bytes| Parser::new(0).parse_all(bytes).collect::<Result<Vec<_>, _>>();
    let parsed = modules.iter().map(|bytes| parse(bytes)).collect::<Result<Vec<_>, _>>()?;
    let (starts, numbers) = number_functions(&parsed)?;

    let (mut functions, mut elements) = (FunctionSection::new(), ElementSection::new());
    let (mut code, mut data) = (CodeSection::new(), DataSection::new());
    for (payloads, start) in parsed.iter().zip(starts) {
        let mut renumber = Renumber(&numbers[start..]);
        for payload in payloads {
            match payload {
                Payload::FunctionSection(own) => {
                    renumber.parse_function_section(&mut functions, own.clone())?
                }
                Payload::ElementSection(own) => {
                    renumber.parse_element_section(&mut elements, own.clone())?
                }
                Payload::CodeSectionEntry(own) => {
                    renumber.parse_function_body(&mut code, own.clone())?
                }
                Payload::DataSection(own) => renumber.parse_data_section(&mut data, own.clone())?,
                _ => {}
            }
        }
    }

    let mut module = Module::new();
    for payload in &parsed[0] {
        match (payload, payload.as_section()) {
            (Payload::FunctionSection(_), _) => module.section(&functions),
            (Payload::CodeSectionStart { .. }, _) => {
                module.section(&elements).section(&code).section(&data)
            }
            (Payload::ElementSection(_) | Payload::DataSection(_), _) => continue,
            (Payload::DataCountSection { .. }, _) | (_, None) => continue,
            (_, Some((id, range))) => module.section(&RawSection { id, data: &modules[0][range] }),
        };
    }
    Ok(module.finish())
}

/// Gives where each module's functions start among all, and what to call in place of each function.
///
/// One module calls another's function through a stub and the table. Within the whole, that call
/// becomes direct, and stubs for the same function outside become one.
fn number_functions(parsed: &[Vec<Payload>]) -> Result<(Vec<usize>, Vec<u32>)> {
    let (mut starts, mut slots, mut table) = (Vec::new(), Vec::new(), HashMap::new());
    for payloads in parsed {
        let start = slots.len();
        starts.push(start);
        for payload in payloads {
            match payload {
                Payload::ImportSection(section) => {
                    for import in section.clone().into_imports() {
                        slots.extend(matches!(import?.ty, TypeRef::Func(_)).then_some(None));
                    }
                }
                Payload::ElementSection(section) => {
                    for element in section.clone() {
                        let element = element?;
                        if let ElementKind::Active { offset_expr, .. } = element.kind
                            && let Operator::I32Const { value } =
                                offset_expr.get_operators_reader().read()?
                            && let ElementItems::Functions(functions) = element.items
                        {
                            for (slot, function) in (value..).zip(functions) {
                                table.insert(slot, start as u32 + function?);
                            }
                        }
                    }
                }
                Payload::CodeSectionEntry(body) => slots.push(slot_of_stub(body)),
                _ => {}
            }
        }
    }
    let number = |(own, slot): (u32, Option<i32>)| match slot {
        Some(slot) => *table.entry(slot).or_insert(own),
        None => own,
    };
    Ok((starts, (0..).zip(slots).map(number).collect()))
}

/// The slot of the table that a function calls, if all it does is pass its arguments on in order.
fn slot_of_stub(body: &FunctionBody) -> Option<i32> {
    let mut reader = body.get_operators_reader().ok()?;
    let mut operators = (0..).map_while(|at| Some((at, reader.read().ok()?)));
    let other = operators.find(|(at, found)| *found != Operator::LocalGet { local_index: *at })?;
    match [other, operators.next()?, operators.next()?].map(|(_, operator)| operator) {
        [Operator::I32Const { value }, Operator::CallIndirect { .. }, Operator::End] => Some(value),
        _ => None,
    }
}

struct Renumber<'a>(&'a [u32]);

impl Reencode for Renumber<'_> {
    type Error = Infallible;

    fn function_index(&mut self, own: u32) -> Result<u32, Error> {
        Ok(self.0[own as usize])
    }
}
