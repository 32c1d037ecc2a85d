//! The methods `classifier.*`.

use std::path::PathBuf;

use serde_json::Value;

use super::{Error, Server, find, parse};
use crate::executor::{ClassifierRequest as Request, read_classifier};

impl Server {
    pub(super) fn classifier(&self, method: &str, params: &Value) -> Result<Value, Error> {
        let index = || Ok(parse::<Option<_>>(params, "index")?.unwrap_or(0));
        let request = match method {
            "load" => match parse::<PathBuf>(params, "file")? {
                file if file.is_relative() => return Err(Error::misuse("`file` must be absolute")),
                file => Request::Load(read_classifier(&file).map_err(Error::failed)?),
            },
            "unload" => Request::Unload,
            "show" => Request::Show,
            "get" => Request::Get {
                map: parse(params, "map")?,
                index: index()?,
                count: parse(params, "count")?,
            },
            "set" => Request::Set {
                map: parse(params, "map")?,
                index: index()?,
                values: parse(params, "values")?,
            },
            _ => return Err(Error::no_method("classifier", method)),
        };
        let name: String = parse(params, "disk")?;
        find(&self.config(), &name, "disk")?;
        let _disk = self.locks.take([&name]);
        let name = name.clone();
        self.executor
            .ask(move |it, answer| it.classifier_command(&name, request, answer))
            .map_err(Error::failed)
    }
}
