mod lifecycle;
mod peer;
mod requests;
