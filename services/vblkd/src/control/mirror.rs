//! The methods `mirror.*`.

use serde_json::{Value, json};

use super::{Error, Server, find, parse};
use crate::supervisor::Ask;

impl Server {
    pub(super) fn mirror(&self, method: &str, params: &Value) -> Result<Value, Error> {
        let name = || parse::<String>(params, "mirror");
        match method {
            "scrub" => {
                let repair: Option<bool> = parse(params, "repair")?;
                self.command("mirror", &name()?, "scrub", json!({"repair": repair}))
            }
            "force" => {
                find(&self.config(), &name()?, "mirror")?;
                parse::<String>(params, "leg")?;
                self.ask(Ask::Force { name: name()?, params: params.clone() })
            }
            _ => Err(Error::no_method("mirror", method)),
        }
    }
}
