//! The methods `crypt.*`. Their keys are hashed passphrases, which only crypt can judge.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Error, Server, find, parse};
use crate::keys::hashing::live_header;
use crate::keys::place::{Place, places};

/// The answer to `crypt.copies`.
#[derive(Default, Deserialize, Serialize)]
struct Copies {
    snapshots: u64,
    volumes: Vec<String>,
}

impl Server {
    pub(super) fn crypt(&self, method: &str, params: &Value) -> Result<Value, Error> {
        let needed: &[&str] = match method {
            "slots" | "copies" => &[],
            "test-key" => &["key"],
            "add-key" | "change-key" => &["old", "new"],
            "remove-key" => &["old"],
            _ => return Err(Error::no_method("crypt", method)),
        };
        let name: String = parse(params, "node")?;
        if let Some(key) = needed.iter().find(|key| params[key].is_null()) {
            return Err(Error::misuse(format!("`{key}` is missing")));
        }
        match method {
            "copies" => self.copies(&name),
            "slots" | "test-key" => self.ask_crypt(&name, method, params.clone()),
            _ => self.change_slots(&name, method, params),
        }
    }

    fn places_of(&self, name: &str) -> Result<Vec<Place>, Error> {
        let config = self.config();
        Ok(places(&*config, find(&config, name, "crypt")?))
    }

    /// Asks about the key slots that would open a node now. `params` is an object.
    pub(crate) fn ask_crypt(
        &self,
        name: &str,
        method: &str,
        mut params: Value,
    ) -> Result<Value, Error> {
        params["live_header"] = live_header(self, &self.places_of(name)?)?;
        self.command("crypt", name, method, params)
    }

    fn change_slots(&self, name: &str, method: &str, params: &Value) -> Result<Value, Error> {
        let own = self.places_of(name)?;
        let result = self.command("crypt", name, method, params.clone());
        // Even a change that has failed may have been made. Nodes on snapshots go by these slots too.
        let config = self.config();
        let is_ours =
            |it: &Place| own.iter().any(|own| own.pool == it.pool && own.name == it.volume());
        for (index, node) in config.nodes.iter().enumerate() {
            if node.name == name || places(&*config, index).iter().any(is_ours) {
                self.key_files.doubt(&node.name);
            }
        }
        result?;
        for place in own {
            if let Err(error) = self.command("snap", &place.pool, "mark-header", place.params()) {
                log::warn!(
                    "{error}; roll {} back only while crypt \"{name}\" is in the config",
                    place.name
                );
            }
        }
        Ok(Value::Null)
    }

    fn copies(&self, name: &str) -> Result<Value, Error> {
        let mut all = Copies::default();
        for place in self.places_of(name)? {
            let found = self.command("snap", &place.pool, "key-copies", place.params())?;
            let found = Copies::deserialize(found).map_err(Error::failed)?;
            all.snapshots = all.snapshots.saturating_add(found.snapshots);
            all.volumes.extend(found.volumes);
        }
        Ok(json!(all))
    }
}
