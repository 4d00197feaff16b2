//! The JSON that the database holds of a running cohort. A node of a later release must be able to
//! run it, so no name in it may change. The texts are written out, and not made by the code.

use covey_rounds::CohortSpec;
use serde_json::{Value, json};

/// The base point of P-256, and twice that.
const KEYS: [&str; 2] = [
    "046b17d1f2e12c4247f8bce6e563a440f277037d812deb33a0f4a13945d898c296\
       4fe342e2fe1a7f9b8ee7eb4a7c0f9e162bce33576b315ececbb6406837bf51f5",
    "047cf27b188d034f7e8a52380304b51ac3c08969e277f21b35a60b48fc47669978\
       07775510db8ed040293d9ac69f7430dbba7dade63ce982299e04b79d227873d1",
];
const COHORT: &str = "000102030405060708090a0b0c0d0e0f";

fn digest(byte: u8) -> String {
    format!("{byte:02x}").repeat(32)
}

fn cohort(purpose: Value, window: Value) -> Value {
    let members = json!([
        { "receipt": digest(1), "advert": [KEYS, digest(2), 1], "subject": digest(3), "mark": digest(4) },
        { "receipt": digest(5), "advert": [KEYS, digest(6), 0], "subject": null, "mark": null },
    ]);
    json!({ "id": COHORT, "purpose": purpose, "window": window, "members": members })
}

fn secure() -> Value {
    json!({ "max_dropout": 0.25, "max_collusion": 0.125 })
}

fn evaluation() -> Value {
    let scoring = json!({ "classes": 3, "bins": 0 });
    let spec =
        json!({ "version": 7, "scoring": scoring, "subject": digest(7), "secure": secure() });
    cohort(json!({ "Evaluate": spec }), Value::Null)
}

fn read_and_write(stored: &Value) -> Value {
    let spec: CohortSpec = serde_json::from_str(&stored.to_string()).unwrap();
    serde_json::to_value(spec).unwrap()
}

#[test]
fn a_cohort_that_trains_keeps_its_json() {
    let model = json!({
        "version": 7, "graph": digest(7), "weights": digest(8), "data": digest(9),
        "quantized": true, "tables": digest(10),
    });
    let scale = json!({
        "wide": false, "range": 0.5, "level": { "rms": 0.25, "clients": 10 }, "clip_norm": 1.5,
        "room": { "clients": 10, "dims": [4, 0, 0, 0, 0, 0, 0, 0], "keys": [64, 0, 0, 0, 0, 0, 0, 0] },
        "bounds": { "settings": digest(11), "updates": null, "mean": null, "scaled": 0 },
        "diverged": { "count": 0.5, "variance": 2.0, "rounds": 3 },
    });
    let purpose = json!({ "Train": { "model": model, "round": 6, "scale": scale } });
    for window in [Value::Null, json!({ "newest": 7, "weights": [digest(8), digest(12)] })] {
        let stored = cohort(purpose.clone(), window);
        assert_eq!(read_and_write(&stored), stored);
    }
}

#[test]
fn a_cohort_that_evaluates_keeps_its_json() {
    assert_eq!(read_and_write(&evaluation()), evaluation());
}

#[test]
fn a_cohort_that_reports_keeps_its_json() {
    let noise =
        json!({ "mechanism": "distributed", "steps": 1024.0, "variance": 9.0, "votes": false });
    for noise in [Value::Null, noise] {
        let spec = json!({
            "run": 2, "window": 20_000, "cohort": COHORT, "subject": digest(7), "secure": secure(),
            "numbers": 5, "strings": { "capacity": 100, "bytes": 32 }, "noise": noise,
        });
        let stored = cohort(json!({ "Report": spec }), Value::Null);
        assert_eq!(read_and_write(&stored), stored);
    }
}

#[test]
fn an_advert_without_a_revision_has_the_first() {
    let mut stored = evaluation();
    stored["members"][1]["advert"] = json!([KEYS, digest(6)]);
    assert_eq!(read_and_write(&stored), evaluation());
}
