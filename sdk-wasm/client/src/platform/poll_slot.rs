//! Rations long polls in a browser.
//!
//! Over HTTP/1.1 all of a profile's tabs share six connections to a server. If polls held them all,
//! the messages that those polls wait for could not be sent. Web Locks count across tabs.

use js_sys::{Function, Object, Promise, Reflect};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::JsFuture;

const SLOTS: u32 = 3;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(catch, js_namespace = ["navigator", "locks"], js_name = request)]
    fn request_lock(name: &str, options: &Object, callback: &JsValue) -> Result<Promise, JsValue>;
}

/// The right to keep one request open, until it is dropped.
pub struct PollSlot {
    release: Option<Function>,
}

impl Drop for PollSlot {
    fn drop(&mut self) {
        if let Some(release) = &self.release {
            let _ = release.call0(&JsValue::NULL);
        }
    }
}

fn deferred() -> (Promise, Function) {
    let mut resolver = None;
    let promise = Promise::new(&mut |resolve, _| resolver = Some(resolve));
    (promise, resolver.expect("a promise runs its executor at once"))
}

impl PollSlot {
    /// `None` if all are taken. Node has no such limit, and some pages have no locks to count with.
    pub async fn take(server: &str) -> Option<Self> {
        if !Reflect::has(&js_sys::global(), &"WorkerGlobalScope".into()).unwrap_or(false) {
            return Some(Self { release: None });
        }
        for number in 0..SLOTS {
            match Self::try_lock(&format!("covey poll {number} {server}")).await {
                Ok(None) => {}
                Ok(slot) => return slot,
                Err(_) => return Some(Self { release: None }),
            }
        }
        None
    }

    async fn try_lock(name: &str) -> Result<Option<Self>, JsValue> {
        let ((released, release), (answered, answer)) = (deferred(), deferred());
        // Made first, so that the lock is released even if this future is dropped.
        let slot = Self { release: Some(release) };
        let hold = Closure::once_into_js(move |lock: JsValue| {
            answer.call1(&JsValue::NULL, &lock).map(|_| released)
        });
        let options = Object::new();
        Reflect::set(&options, &"ifAvailable".into(), &true.into())?;
        let refused = request_lock(name, &options, &hold)?;
        let lock = JsFuture::from(Promise::race(&js_sys::Array::of2(&answered, &refused))).await?;
        Ok((!lock.is_null()).then_some(slot))
    }
}
