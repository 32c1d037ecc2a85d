//! The methods `disk.*`.

use serde_json::Value;

use super::{Error, Server, parse};

impl Server {
    pub(super) fn disk(&self, method: &str, params: &Value) -> Result<Value, Error> {
        match method {
            "evict" => self.command("disk", &parse::<String>(params, "disk")?, method, Value::Null),
            _ => Err(Error::no_method("disk", method)),
        }
    }
}
