//! Matrix products.

use super::{Node, Outputs, Table};
use crate::error::{Result, ensure};
use crate::ir::{self, Func, Id};

pub const OPERATORS: Table = &[("Gemm", gemm), ("MatMul", matmul)];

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
    let (a, b) = (node.tensor(0)?, node.tensor(1)?);
    let (left, right) = (node.shape(0)?, node.shape(1)?);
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

    let tape = &mut *node.tape;
    let a = tape.broadcast(a, &[&batch, left_matrix].concat())?;
    let (a, b) = if right_batch.iter().all(|&len| len == 1) {
        // One tall product: the weight's gradient then needs no sum over the batch.
        (tape.reshape(a, &[1, count * m, k])?, tape.reshape(b, &[1, k, n])?)
    } else {
        let b = tape.broadcast(b, &[&batch, right_matrix].concat())?;
        (tape.reshape(a, &[count, m, k])?, tape.reshape(b, &[count, k, n])?)
    };
    let product = tape.matmul(a, b)?;
    Ok(tape.reshape(product, &shape)?.into())
}
