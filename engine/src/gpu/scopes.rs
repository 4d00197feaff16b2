//! Error scopes around all of a browser device's work. Without them a failure is told only by an
//! event, which may come after the results or never.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Poll, ready};

use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};

type Verdict = Pin<Box<dyn Future<Output = Option<wgpu::Error>>>>;

#[derive(Default)]
pub struct Scopes {
    /// The innermost first, which is the order in which they must be closed.
    open: RefCell<Vec<wgpu::ErrorScopeGuard>>,
    /// Kept here, so that a caller who stops waiting loses no error.
    closed: RefCell<Vec<Verdict>>,
}

impl Scopes {
    /// Closes those around the work so far, and opens new ones.
    pub fn renew(&self, device: &wgpu::Device) {
        let mut open = self.open.borrow_mut();
        for scope in open.drain(..) {
            self.closed.borrow_mut().push(Box::pin(scope.pop()));
        }
        for filter in [Validation, OutOfMemory, Internal] {
            open.insert(0, device.push_error_scope(filter));
        }
    }

    /// An error that a closed scope caught.
    pub async fn error(&self) -> Option<wgpu::Error> {
        poll_fn(|context| {
            let mut closed = self.closed.borrow_mut();
            while let Some(verdict) = closed.last_mut() {
                let error = ready!(verdict.as_mut().poll(context));
                closed.pop();
                if error.is_some() {
                    return Poll::Ready(error);
                }
            }
            Poll::Ready(None)
        })
        .await
    }
}
