//! Lowers an ONNX graph to primitives for one batch size, folding whatever is known by then.
//!
//! Each family lists its operators in a table. A lowering describes the forward pass only.

mod activation;
mod arithmetic;
mod attention;
mod batch;
mod bounds;
mod constant;
mod forward;
mod index;
mod linear;
mod logic;
mod loss;
mod node;
mod normalize;
mod operators;
mod parts;
mod recurrent;
mod reduce;
mod resize;
mod shape;
mod singular;
mod trigonometry;
mod widths;
mod window;

pub use batch::Baked;
pub use bounds::bounds;
pub use forward::{Forward, Source, forward};
pub use node::{Mode, Training};
use node::{Node, Outputs, Table, Value};
pub use operators::check_operators;
#[cfg(test)]
pub use operators::operators;
pub use reduce::log_probabilities;
