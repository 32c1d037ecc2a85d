//! The methods `mirror.*`.

use serde_json::{Value, json};

use super::{Error, Server, find, parse};
use vblk_supervisor_core::Request;

impl Server {
    pub(super) fn mirror(&self, method: &str, params: &Value) -> Result<Value, Error> {
        let name = || parse::<String>(params, "mirror");
        match method {
            "scrub" => {
                let repair: Option<bool> = parse(params, "repair")?;
                let trust: Option<String> = parse(params, "trust")?;
                self.command("mirror", &name()?, "scrub", json!({"repair": repair, "trust": trust}))
            }
            "force" => {
                find(&self.config(), &name()?, "mirror")?;
                let is_preview = parse::<Option<bool>>(params, "dry_run")?.unwrap_or_default();
                self.request(Request::Force {
                    name: name()?,
                    leg: parse(params, "leg")?,
                    is_preview,
                })
            }
            _ => Err(Error::no_method("mirror", method)),
        }
    }
}
