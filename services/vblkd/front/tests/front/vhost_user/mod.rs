mod lifecycle;
mod limits;
mod peer;
mod requests;
