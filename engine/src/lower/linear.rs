//! Matrix products.

use super::{Node, Outputs, Table};
use crate::error::{Result, ensure, invalid};
use crate::ir::{self, Func, Id, IntFunc, Tape};

pub const OPERATORS: Table = &[("Einsum", einsum), ("Gemm", gemm), ("MatMul", matmul)];

fn gemm(node: &mut Node) -> Result<Outputs> {
    let (a, b) = (matrix(node, 0, "transA")?, matrix(node, 1, "transB")?);
    let product = node.tape.matmul(a, b)?;
    let shape = node.tape.shape(product);
    let product = node.tape.reshape(product, &shape[1..])?;
    let product = node.tape.scale(product, node.float("alpha", 1.0))?;
    if !node.has(2) {
        return Ok(product.into());
    }
    let bias = node.tensor(2)?;
    let bias = node.tape.scale(bias, node.float("beta", 1.0))?;
    let bias = node.tape.broadcast(bias, &shape[1..])?;
    Ok(node.tape.binary(Func::Add, product, bias)?.into())
}

/// An input of Gemm, as a batch of one matrix.
fn matrix(node: &mut Node, input: usize, transposed: &str) -> Result<Id> {
    let (x, shape) = (node.tensor(input)?, node.shape(input)?);
    ensure!(shape.len() == 2, "input {input} has shape {shape:?}, and must be a matrix");
    let x = node.tape.reshape(x, &[1, shape[0], shape[1]])?;
    if node.int(transposed, 0) != 0 { node.tape.transpose(x) } else { Ok(x) }
}

fn matmul(node: &mut Node) -> Result<Outputs> {
    let (a, b) = (node.any(0)?, node.any(1)?);
    let is_float = node.value(0)?.is_float();
    ensure!(is_float == node.value(1)?.is_float(), "the inputs differ in element type");
    let y = multiply_by(node.tape, a, b, if is_float { Tape::matmul } else { exact_product })?;
    Ok(node.like(0, y)?.into())
}

/// [`Tape::matmul`] for integers, but for an axis of length 1 in its result.
fn exact_product(tape: &mut Tape, a: Id, b: Id) -> Result<Id> {
    let (left, right) = (tape.shape(a), tape.shape(b));
    let a = tape.reshape(a, &[left[0], left[1], left[2], 1])?;
    let b = tape.reshape(b, &[right[0], 1, right[1], right[2]])?;
    let terms = tape.exact(IntFunc::Mul, a, b)?;
    tape.exact_along(IntFunc::Add, terms, 2, false)
}

/// NumPy's `matmul`.
pub fn multiply(tape: &mut Tape, a: Id, b: Id) -> Result<Id> {
    multiply_by(tape, a, b, Tape::matmul)
}

fn multiply_by(
    tape: &mut Tape,
    a: Id,
    b: Id,
    product: fn(&mut Tape, Id, Id) -> Result<Id>,
) -> Result<Id> {
    let (left, right) = (tape.shape(a), tape.shape(b));
    ensure!(!left.is_empty() && !right.is_empty(), "an input is a scalar");
    // A vector counts as one row on the left and one column on the right, and loses that axis.
    let (left_batch, left_matrix) = left.split_at(left.len().saturating_sub(2));
    let (right_batch, right_matrix) = right.split_at(right.len().saturating_sub(2));
    let (m, k) = left_matrix.split_at(left_matrix.len() - 1);
    let (other_k, n) = right_matrix.split_at(1);
    ensure!(k == other_k, "shapes {left:?} and {right:?} cannot be multiplied");
    let batch = ir::broadcast(left_batch, right_batch)?;
    let shape = [&batch, m, n].concat();
    let [count, m, k, n] = [&batch, m, k, n].map(|axes| axes.iter().product::<usize>());

    let a = tape.broadcast(a, &[&batch, left_matrix].concat())?;
    let (a, b) = if right_batch.iter().all(|&len| len == 1) {
        // One tall product: the weight's gradient then needs no sum over the batch.
        (tape.reshape(a, &[1, count * m, k])?, tape.reshape(b, &[1, k, n])?)
    } else {
        let b = tape.broadcast(b, &[&batch, right_matrix].concat())?;
        (tape.reshape(a, &[count, m, k])?, tape.reshape(b, &[count, k, n])?)
    };
    let product = product(tape, a, b)?;
    tape.reshape(product, &shape)
}

/// A tensor, and the letter of each of its axes.
type Term = (Id, Vec<u8>);

/// Gives the axes that `...` stands for the numbers from 0 up, counted from the last of them.
fn letters(node: &Node, text: &[u8], dots: impl Fn(usize) -> usize) -> Result<Vec<u8>> {
    let mut letters: Vec<u8> = text.iter().copied().filter(u8::is_ascii_alphabetic).collect();
    if let Some(at) = text.iter().position(|&letter| letter == b'.') {
        let (at, count) = (at.min(letters.len()), dots(letters.len()) as u8);
        letters.splice(at..at, (0..count).rev());
    }
    if (0..letters.len()).any(|at| letters[..at].contains(&letters[at])) {
        return Err(node.unsupported("that repeats a letter within a term"));
    }
    Ok(letters)
}

/// Puts the axes in the order of `groups`, sums over those in none, and merges each group.
fn arrange(tape: &mut Tape, (x, letters): &Term, groups: &[&[u8]]) -> Result<Id> {
    let shape = tape.shape(*x);
    let axis = |letter: &u8| letters.iter().position(|own| own == letter);
    let kept: Vec<usize> = groups.concat().iter().filter_map(axis).collect();
    let summed: Vec<usize> = (0..letters.len()).filter(|axis| !kept.contains(axis)).collect();
    let x = tape.sum(*x, &summed)?;
    let x = tape.permute(x, &[kept, summed].concat())?;
    let len = |group: &&[u8]| group.iter().filter_map(axis).map(|axis| shape[axis]).product();
    tape.reshape(x, &groups.iter().map(len).collect::<Vec<_>>())
}

/// Multiplies two terms, and sums over the letters that are not `needed` afterwards.
fn contract(tape: &mut Tape, a: &Term, b: &Term, needed: &[u8]) -> Result<Term> {
    let pick = |own: &Term, other: &Term, is_shared: bool, is_needed: bool| -> Vec<u8> {
        let fits = |l: &u8| other.1.contains(l) == is_shared && needed.contains(l) == is_needed;
        own.1.iter().copied().filter(fits).collect()
    };
    let (batch, inner) = (pick(a, b, true, true), pick(a, b, true, false));
    let (rows, columns) = (pick(a, b, false, true), pick(b, a, false, true));
    let len = |(x, letters): &Term, letter: &u8| {
        letters.iter().position(|own| own == letter).map(|axis| tape.shape(*x)[axis])
    };
    ensure!(
        batch.iter().chain(&inner).all(|letter| len(a, letter) == len(b, letter)),
        "the terms differ in the length of an axis"
    );
    let letters = [&batch[..], &rows, &columns].concat();
    let shape: Vec<usize> = letters.iter().filter_map(|l| len(a, l).or(len(b, l))).collect();
    let left = arrange(tape, a, &[&batch, &rows, &inner])?;
    let right = arrange(tape, b, &[&batch, &inner, &columns])?;
    let product = tape.matmul(left, right)?;
    Ok((tape.reshape(product, &shape)?, letters))
}

fn einsum(node: &mut Node) -> Result<Outputs> {
    let mut equation = node.text("equation").unwrap_or_default().to_vec();
    equation.retain(|&letter| letter != b' ' && letter != b'-');
    ensure!(equation.len() <= 100, "the equation is too long");
    let mut sides = equation.split(|&letter| letter == b'>');
    let mut terms: Vec<Term> = Vec::new();
    for (input, text) in sides.next().unwrap_or_default().split(|&l| l == b',').enumerate() {
        let rank = node.shape(input)?.len();
        let letters = letters(node, text, |named| rank.saturating_sub(named))?;
        ensure!(letters.len() == rank, "the equation does not fit input {input}");
        terms.push((node.tensor(input)?, letters));
    }
    let all: Vec<u8> = terms.iter().flat_map(|term| term.1.clone()).collect();
    let dots = (0..b'A').take_while(|number| all.contains(number)).count();
    let once = (b'A'..=b'z').filter(|letter| all.iter().filter(|&own| own == letter).count() == 1);
    let implied: Vec<u8> = [b'.'].into_iter().chain(once).collect();
    let result = letters(node, sides.next().unwrap_or(&implied), |_| dots)?;
    ensure!(result.iter().all(|letter| all.contains(letter)), "the result has a letter of its own");

    let mut product = terms.pop().ok_or_else(|| invalid!("the equation is empty"))?;
    while let Some(term) = terms.pop() {
        let needed: Vec<u8> = terms.iter().flat_map(|t| &t.1).chain(&result).copied().collect();
        product = contract(node.tape, &term, &product, &needed)?;
    }
    Ok(arrange(node.tape, &product, &result.chunks(1).collect::<Vec<_>>())?.into())
}
