//! The multipart forms in which files arrive.

use std::sync::Arc;

use axum::extract::{FromRequest, Multipart, Request};
use axum::http::header::CONTENT_TYPE;
use bytes::Bytes;
use covey_shared::{Code, Refusal};
use covey_store::Notes;
use utoipa::openapi::{
    ArrayBuilder, KnownFormat, ObjectBuilder, RefOr, Schema, SchemaFormat, Type,
};
use utoipa::{PartialSchema, ToSchema};

use super::extract::{JsonBody, parse_json, read_body};
use crate::admin::{Submission, compute};
use crate::http::app::App;
use crate::http::error::HttpError;
use crate::task_file::test_set::{CSV, IMAGES, LABELS, TestSet};
use crate::task_file::{MAX_TASK_BYTES, ModelFiles, test_set};

/// Room for the largest model with the largest test set.
const MAX_FORM_BYTES: usize = 1 << 30;
/// Some exporters write a file for each tensor.
const MAX_PARTS: usize = 10_000;

/// A part that a form may have: its name, its kind and its description.
type Field = (&'static str, Kind, &'static str);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Limited as a task file is.
    Text,
    File,
    Files,
}

const EXTERNAL: Field =
    ("external", Kind::Files, "Each file in which an ONNX file keeps weights, under its own name");

const TASK_FIELDS: &[Field] = &[
    ("task", Kind::Text, "The task file"),
    ("set", Kind::Text, "A JSON merge patch of the settings, applied after the file"),
    ("model", Kind::File, "The ONNX file, or for a task with no graph, the safetensors file"),
    EXTERNAL,
    (CSV, Kind::File, "The test set, as a CSV file"),
    (IMAGES, Kind::File, "The test set's images, as an IDX file, gzipped if its name ends in .gz"),
    (LABELS, Kind::File, "The test set's labels, likewise"),
];

const PUSH_FIELDS: &[Field] = &[
    ("model", Kind::File, "A file whose name ends in .onnx or .safetensors"),
    EXTERNAL,
    ("metrics", Kind::Text, "A JSON object of numbers"),
    ("note", Kind::Text, "Any text"),
];

struct Part {
    name: &'static str,
    file_name: String,
    bytes: Bytes,
}

struct Parts(Vec<Part>);

impl Parts {
    async fn read(request: Request, app: &App, fields: &[Field]) -> Result<Self, Refusal> {
        let malformed = |cause: String| Code::Malformed.because(cause);
        let (head, body) = request.into_parts();
        let body = read_body(app, body, MAX_FORM_BYTES).await?;
        let mut parts: Vec<Part> = Vec::new();
        if body.is_empty() {
            return Ok(Self(parts));
        }
        let mut form =
            Multipart::from_request(Request::from_parts(head, body.into()), &()).await.map_err(
                |_| malformed("the body must be multipart/form-data, as from `curl -F`".into()),
            )?;
        while let Some(part) = form.next_field().await.map_err(|e| malformed(e.body_text()))? {
            let (name, file_name) = (part.name().unwrap_or(""), part.file_name().unwrap_or(""));
            let Some(&(name, kind, _)) = fields.iter().find(|field| field.0 == name) else {
                let known: Vec<_> = fields.iter().map(|field| field.0).collect();
                return Err(malformed(format!("unknown part {name:?}; the parts are {known:?}")));
            };
            let is_same = |other: &Part| {
                other.name == name && (kind != Kind::Files || other.file_name == file_name)
            };
            if parts.iter().any(is_same) {
                return Err(malformed(format!("the part `{name}` is there twice")));
            }
            let file_name = file_name.into();
            let bytes = part.bytes().await.map_err(|error| malformed(error.body_text()))?;
            if parts.len() == MAX_PARTS || kind == Kind::Text && bytes.len() as u64 > MAX_TASK_BYTES
            {
                return Err(Code::TooLarge.because(format!(
                    "a form may have {MAX_PARTS} parts, and one of text {MAX_TASK_BYTES} bytes"
                )));
            }
            parts.push(Part { name, file_name, bytes });
        }
        Ok(Self(parts))
    }

    fn take(&mut self, name: &str) -> Option<Part> {
        self.0.extract_if(.., |part| part.name == name).next()
    }

    fn take_json<T: serde::de::DeserializeOwned + Default>(
        &mut self,
        name: &str,
    ) -> Result<T, Refusal> {
        let parse = |part: Part| parse_json(&format!("the part `{name}`"), &part.bytes);
        self.take(name).map_or(Ok(T::default()), parse)
    }

    fn take_model(&mut self) -> Option<ModelFiles> {
        let Part { file_name: name, bytes, .. } = self.take("model")?;
        let external = self.0.extract_if(.., |part| part.name == EXTERNAL.0);
        let external = external.map(|part| (part.file_name, part.bytes)).collect();
        Some(ModelFiles { name, bytes, external })
    }
}

/// The form of [`TASK_FIELDS`], or as JSON, only its `set`.
pub struct TaskForm(pub Submission);

impl FromRequest<Arc<App>> for TaskForm {
    type Rejection = HttpError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, HttpError> {
        let kind = request.headers().get(CONTENT_TYPE).map(|kind| kind.as_bytes());
        if kind.is_some_and(|kind| !kind.to_ascii_lowercase().starts_with(b"multipart/")) {
            let JsonBody(set) = JsonBody::from_request(request, app).await?;
            return Ok(Self(Submission { set, ..Submission::default() }));
        }
        let mut parts = Parts::read(request, app, TASK_FIELDS).await?;
        let test: Vec<Part> =
            [CSV, IMAGES, LABELS].iter().flat_map(|name| parts.take(name)).collect();
        let test = compute(move || {
            let unpack = |Part { name, file_name, bytes }: &Part| {
                let unpacked = test_set::unpack(file_name.as_ref(), &bytes[..]);
                Ok((*name, unpacked.map_err(|error| error.context(format!("`{name}`")))?))
            };
            let files = test.iter().map(unpack).collect::<anyhow::Result<Vec<_>>>()?;
            (!files.is_empty()).then(|| TestSet::new(&files)).transpose()
        });
        Ok(Self(Submission {
            task: parts.take("task").map(|part| part.bytes),
            set: parts.take_json("set")?,
            model: parts.take_model(),
            test: test.await?,
        }))
    }
}

/// The form of [`PUSH_FIELDS`].
pub struct PushForm(pub ModelFiles, pub Notes);

impl FromRequest<Arc<App>> for PushForm {
    type Rejection = HttpError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, HttpError> {
        let mut parts = Parts::read(request, app, PUSH_FIELDS).await?;
        let model = parts.take_model();
        let model = model.ok_or(Code::Malformed.because("send the weights as the part `model`"))?;
        let note = parts.take("note").map(|part| String::from_utf8_lossy(&part.bytes).into());
        let notes = Notes { metrics: parts.take_json("metrics")?, note };
        notes.check()?;
        Ok(Self(model, notes))
    }
}

fn schema(fields: &[Field]) -> RefOr<Schema> {
    let add = |form: ObjectBuilder, &(name, kind, description): &Field| {
        let format = (kind != Kind::Text).then_some(SchemaFormat::KnownFormat(KnownFormat::Binary));
        let part = ObjectBuilder::new().schema_type(Type::String).format(format);
        let part = part.description(Some(description));
        match kind {
            Kind::Files => form.property(name, ArrayBuilder::new().items(part)),
            _ => form.property(name, part),
        }
    };
    fields.iter().fold(ObjectBuilder::new(), add).into()
}

impl ToSchema for TaskForm {}
impl PartialSchema for TaskForm {
    fn schema() -> RefOr<Schema> {
        schema(TASK_FIELDS)
    }
}

impl ToSchema for PushForm {}
impl PartialSchema for PushForm {
    fn schema() -> RefOr<Schema> {
        schema(PUSH_FIELDS)
    }
}
