//! The methods `mirror.*`.

use serde_json::{Value, json};

use super::{Error, Server, find, parse};
use vblk_supervisor_core::Request;

/// A caller waits for a scrub across this many restarts of its mirror.
const MOST_RESTARTS: usize = 10;

impl Server {
    pub(super) fn mirror(&self, method: &str, params: &Value) -> Result<Value, Error> {
        let name = || parse::<String>(params, "mirror");
        match method {
            "scrub" => {
                let repair: Option<bool> = parse(params, "repair")?;
                let trust: Option<String> = parse(params, "trust")?;
                let scrub = |rejoin: bool| {
                    let params = json!({"repair": repair, "trust": trust, "rejoin": rejoin});
                    self.command("mirror", &name()?, "scrub", params)
                };
                // If the mirror's process has been replaced, its successor goes on with the scrub.
                let is_answer = |reply: &Value| !reply.is_null();
                scrub(false).or_else(|error| {
                    (0..MOST_RESTARTS).find_map(|_| scrub(true).ok()).filter(is_answer).ok_or(error)
                })
            }
            "cancel_scrub" => self.command("mirror", &name()?, "scrub", json!({"cancel": true})),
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
