//! Puts a module's similar functions side by side, which makes it smaller when it is compressed.
//!
//! wasm-bindgen orders functions by size, and gzip finds a repeat only within 32 kB. No instruction
//! changes but for the numbers of the functions.

use std::convert::Infallible;

use anyhow::Result;
use wasm_encoder::reencode::{Error, Reencode};
use wasm_encoder::{CodeSection, FunctionSection, Module};
use wasmparser::{CodeSectionReader, FunctionSectionReader, Parser, Payload, TypeRef};

/// Functions are alike if they share runs of this many bytes.
const RUN: usize = 5;
const HASH_BITS: u32 = 20;
/// A run that more functions have is near at hand in any order.
const COMMON: usize = 100;
/// A function counts for nothing once this many bytes have followed it.
const WINDOW: usize = 8000;

/// Always goes on with the function that is most like the last few.
fn by_likeness(bodies: &[&[u8]]) -> Vec<usize> {
    let hash = |run: &[u8]| {
        let whole = run.iter().fold(0, |whole, &byte| whole << 8 | u64::from(byte));
        (whole.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - HASH_BITS)) as usize
    };
    let (mut runs, mut holders) = (vec![vec![]; bodies.len()], vec![vec![]; 1 << HASH_BITS]);
    for (function, body) in bodies.iter().enumerate() {
        for run in body.windows(RUN).map(hash) {
            if holders[run].last() != Some(&function) {
                holders[run].push(function);
                runs[function].push(run);
            }
        }
    }
    // For each run, the functions in the window that have it. For each function, its runs there.
    let (mut in_window, mut shared) = (vec![0; holders.len()], vec![0; bodies.len()]);
    let mut count = |function: usize, step: i64, shared: &mut [i64]| {
        for &run in runs[function].iter().filter(|&&run| holders[run].len() < COMMON) {
            in_window[run] += step;
            if in_window[run] == step.max(0) {
                holders[run].iter().for_each(|&holder| shared[holder] += step);
            }
        }
    };
    let (mut order, mut left) = (Vec::new(), Vec::from_iter(0..bodies.len()));
    let (mut oldest, mut bytes) = (0, 0);
    while let Some(best) = (0..left.len())
        .max_by_key(|&at| (shared[left[at]] << 20) / (runs[left[at]].len() as i64 + 20))
    {
        let next = left.swap_remove(best);
        order.push(next);
        count(next, 1, &mut shared);
        bytes += bodies[next].len();
        while bytes > WINDOW && order[oldest] != next {
            count(order[oldest], -1, &mut shared);
            bytes -= bodies[order[oldest]].len();
            oldest += 1;
        }
    }
    order
}

pub fn sort_functions(bytes: &[u8]) -> Result<Vec<u8>> {
    let (mut imports, mut bodies) = (0, Vec::new());
    for payload in Parser::new(0).parse_all(bytes) {
        match payload? {
            Payload::ImportSection(section) => {
                for import in section.into_imports() {
                    imports += usize::from(matches!(import?.ty, TypeRef::Func(_)));
                }
            }
            Payload::CodeSectionEntry(body) => bodies.push(body.as_bytes()),
            _ => {}
        }
    }
    let order = by_likeness(&bodies);
    let mut numbers: Vec<u32> = (0..(imports + bodies.len()) as u32).collect();
    for (place, &own) in order.iter().enumerate() {
        numbers[imports + own] = (imports + place) as u32;
    }
    let mut module = Module::new();
    Sorter { order: &order, numbers }.parse_core_module(&mut module, Parser::new(0), bytes)?;
    Ok(module.finish())
}

struct Sorter<'a> {
    /// The module's own functions, by their old places.
    order: &'a [usize],
    /// The new number of each function, imports included.
    numbers: Vec<u32>,
}

impl Reencode for Sorter<'_> {
    type Error = Infallible;

    fn function_index(&mut self, old: u32) -> Result<u32, Error> {
        Ok(self.numbers[old as usize])
    }

    fn parse_function_section(
        &mut self,
        sorted: &mut FunctionSection,
        section: FunctionSectionReader,
    ) -> Result<(), Error> {
        let types = section.into_iter().collect::<Result<Vec<_>, _>>()?;
        for &own in self.order {
            sorted.function(types[own]);
        }
        Ok(())
    }

    fn parse_code_section(
        &mut self,
        sorted: &mut CodeSection,
        section: CodeSectionReader,
    ) -> Result<(), Error> {
        let bodies = section.into_iter().collect::<Result<Vec<_>, _>>()?;
        self.order.iter().try_for_each(|&own| self.parse_function_body(sorted, bodies[own].clone()))
    }
}
