//! URLs, parsed by the JavaScript host, so that a page need not download a parser.

use wasm_bindgen::JsValue;

/// The part of the `url` crate's type that the client uses. Both follow the WHATWG standard.
#[derive(Clone)]
pub struct Url {
    text: String,
    scheme: String,
    host: String,
    origin: String,
}

pub struct Origin<'a>(&'a str);

impl Origin<'_> {
    pub fn ascii_serialization(&self) -> String {
        self.0.into()
    }
}

impl Url {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        Self::read(web_sys::Url::new(text))
    }

    pub fn join(&self, relative: &str) -> Result<Self, &'static str> {
        Self::read(web_sys::Url::new_with_base(relative, &self.text))
    }

    fn read(parsed: Result<web_sys::Url, JsValue>) -> Result<Self, &'static str> {
        let url = parsed.map_err(|_| "it is malformed")?;
        let scheme = url.protocol().trim_end_matches(':').into();
        Ok(Self { text: url.href(), scheme, host: url.hostname(), origin: url.origin() })
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    pub fn origin(&self) -> Origin<'_> {
        Origin(&self.origin)
    }

    pub fn host_str(&self) -> Option<&str> {
        Some(self.host.as_str()).filter(|host| !host.is_empty())
    }
}
