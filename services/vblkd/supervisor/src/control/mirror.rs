//! The methods `mirror.*`.

use serde_json::{Value, json};

use super::{Error, Server, find, parse};
use crate::supervisor::{Ask, Job};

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
                parse::<String>(params, "leg")?;
                parse::<Option<bool>>(params, "dry_run")?;
                self.ask(Ask::Force { name: name()?, params: params.clone() }).or_else(|error| {
                    // A mirror that has not opened answers a dry run by refusing to.
                    let warning = Job::preview_in(&error.to_string());
                    warning.map(|warning| json!({"warning": warning})).ok_or(error)
                })
            }
            _ => Err(Error::no_method("mirror", method)),
        }
    }
}
