//! Messages as FlatBuffers (`schemas/covey.fbs`). Bytes are verified and parsed once, here, into
//! types that are valid.
//!
//! A request's body is its ticket followed by the message, so that the aggregator knows who is
//! speaking before it reads an upload.

mod encoding;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks, mismatched_lifetime_syntaxes)]
#[rustfmt::skip]
mod generated;
mod offer;
mod reply;
mod request;

use flatbuffers::{
    FlatBufferBuilder, Follow, UnionWIPOffset, Verifiable, VerifierOptions, WIPOffset,
};
use generated as fb;
pub use reply::{Described, Outcome, Plan, Reply};
pub use request::Request;

use crate::secagg::Keys;
use crate::{Code, Digest, PROTOCOL_VERSION, Refusal};

/// The most that a message other than an upload takes: 1,024 shares come to 147 kB.
pub const MAX_MESSAGE_BYTES: usize = 256 * 1024;
/// On a reply, what the client's next messages should have as their `via` parameter.
pub const VIA_HEADER: &str = "covey-via";
/// The most that the ticket and the framing add to the masked vector of an upload.
pub const UPLOAD_OVERHEAD: usize = 256;
/// The same for a report, with its nonce, its sealed seed and its dedup tag.
pub const REPORT_OVERHEAD: usize = 512;

type Body = (fb::Body, WIPOffset<UnionWIPOffset>);

/// Builds the table of that name as a message's body.
macro_rules! body {
    ($builder:expr, $table:ident, $args:expr) => {{
        let args = $args;
        (fb::Body::$table, fb::$table::create($builder, &args).as_union_value())
    }};
}
use body;

fn finish(prefix: &[u8], builder: &mut FlatBufferBuilder<'_>, (body_type, body): Body) -> Vec<u8> {
    let args = fb::MessageArgs { protocol: PROTOCOL_VERSION, body_type, body: Some(body) };
    let message = fb::Message::create(builder, &args);
    fb::finish_message_buffer(builder, message);
    [prefix, builder.finished_data()].concat()
}

/// `T` is the schema's `Message`, or one of its narrower forms.
fn verify<'a, T: 'a + Follow<'a, Inner = T> + Verifiable>(
    bytes: &'a [u8],
    protocol: fn(&T) -> u16,
) -> Result<T, Refusal> {
    if bytes.get(4..8) != Some(fb::MESSAGE_IDENTIFIER.as_bytes()) {
        return Err(Code::Malformed.because("this is not a Covey message"));
    }
    // Strings may overlap, so their unfolded size needs a limit of its own.
    let max_apparent_size = 2 * bytes.len() + 1024;
    let options = VerifierOptions { max_apparent_size, ..VerifierOptions::default() };
    let message = flatbuffers::root_with_opts::<T>(&options, bytes).map_err(|error| {
        // A page does without the code that says where.
        if cfg!(target_arch = "wasm32") {
            return Code::Malformed.because("the message is corrupt");
        }
        let cause = error.to_string();
        Code::Malformed
            .because(format!("the message is corrupt: {}", cause.lines().next().unwrap_or("")))
    })?;
    match protocol(&message) {
        PROTOCOL_VERSION => Ok(message),
        other => Err(Code::UnsupportedProtocol.because(format!(
            "the message is in protocol {other}, and this side speaks {PROTOCOL_VERSION}"
        ))),
    }
}

impl From<&fb::Digest> for Digest {
    fn from(digest: &fb::Digest) -> Self {
        Self(digest.bytes().into())
    }
}

impl From<Digest> for fb::Digest {
    fn from(digest: Digest) -> Self {
        Self::new(&digest.0)
    }
}

impl TryFrom<&fb::Keys> for Keys {
    type Error = Refusal;

    fn try_from(keys: &fb::Keys) -> Result<Self, Refusal> {
        Self::from_bytes(&keys.channel().into(), &keys.mask().into())
            .ok_or_else(|| Code::Malformed.because("a public key is not a point on P-256"))
    }
}

impl From<Keys> for fb::Keys {
    fn from(keys: Keys) -> Self {
        let [channel, mask] = keys.to_bytes();
        Self::new(&channel, &mask)
    }
}
