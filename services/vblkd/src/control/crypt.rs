//! The methods `crypt.*`. Their keys are hashed passphrases, which only crypt can judge.

use serde_json::Value;

use super::{Error, Server, parse};

impl Server {
    #[allow(dead_code)]
    pub(super) fn check_key_files(&self) {}

    pub(super) fn crypt(&self, method: &str, params: &Value) -> Result<Value, Error> {
        let needed: &[&str] = match method {
            "slots" => &[],
            "test-key" => &["key"],
            "add-key" | "change-key" => &["old", "new"],
            "remove-key" => &["old"],
            _ => return Err(Error::no_method("crypt", method)),
        };
        let name: String = parse(params, "node")?;
        if let Some(key) = needed.iter().find(|key| params[key].is_null()) {
            return Err(Error::misuse(format!("`{key}` is missing")));
        }
        self.command("crypt", &name, method, params.clone())
    }
}
