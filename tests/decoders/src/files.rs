//! What comes from files: tasks, examples and models.

#[allow(dead_code, reason = "only its parser is fuzzed")]
#[path = "../../../aggregator/server/src/dataset/idx.rs"]
mod idx;

use std::sync::LazyLock;

use covey_engine::{Graph, Values};
use covey_model::data::{self, Dialect, Reader};
use covey_shared::statistics::{Encoder, StatisticsQuery};
use covey_shared::task::Task;
use covey_shared::training::Training;

use crate::{Target, read_files};

pub const TASK: Target = Target { name: "task", run: task, seeds: tasks };
pub const CSV: Target = Target { name: "csv", run: csv, seeds: tables };
pub const IDX: Target = Target { name: "idx", run: idx, seeds: arrays };
pub const ONNX: Target = Target { name: "onnx", run: onnx, seeds: models };

const FIXTURES: &str = "engine/tests/fixtures";

fn tasks() -> Vec<Vec<u8>> {
    let every_table = "name = 't'\nmodel = 'm'\nrounds = 3\n\
        [data]\nfeatures = ['a', 'b']\nlabel = 'c'\nclasses = ['x', 'y']\nscale = [1.0, 2.0]\n\
        [train]\nloss = { output = 'o' }\noptimizer = 'adam'\nmax_steps = 9\n\
        [round]\nclients = 90\ncohort_size = 70\nmin_clients = 60\ndeadline = '1m 5s'\n\
        [secure]\nmax_dropout = 0.1\n[compression]\nbits = 12\nkeep = 0.5\n[server]\nlearning_rate = 2.0";
    let mut tasks = read_files("examples/mnist", |name| name.ends_with(".toml"));
    tasks.push(every_table.into());
    let with_helper = "name = 't'\nmodel = 'm'\n[round]\nclients = 20000\n\
        [helper]\norigin = 'https://a.test:1'\nexpiry = '9days'\n[privacy]\nmechanism = 'none'";
    tasks.push(with_helper.into());
    tasks.extend(read_files("examples/movielens", |name| name.ends_with(".toml")));
    tasks
}

/// The server stores a task as JSON, and must read the same one back.
fn task(file: &[u8]) -> bool {
    let Some(task) = str::from_utf8(file).ok().and_then(|text| Task::from_toml(text).ok()) else {
        return false;
    };
    let stored: Task = serde_json::from_value(serde_json::to_value(&task).unwrap()).unwrap();
    assert_eq!(stored, task);
    assert!(task.helper.is_some() || task.sizing(task.round.largest_cohort()).is_some());
    true
}

fn tables() -> Vec<Vec<u8>> {
    let plain = r#"{"features":["a","b","c","d","e","f","g","h","i","j","k","l","m"],"label":"y"}"#;
    let rich = r#"{"features":["a","b","c"],"label":"y","classes":["p","q","r"],"weight":"w","fill":{"a":1},
        "missing":"skip","unlisted":"other","scale":2,"categories":{"c":["0","1","2","3","4","5","6","7","8","s"]}}"#;
    let tables = [
        (plain, "a,b,c,d,e,f,g,h,i,j,k,l,m,y\n1,2,3,4,5,6,7,8,9,-1,1e2,.5,true,1\n"),
        (
            rich,
            "\u{feff}A title\r\n\r\nY;a;b;c;w\r\np;1,5;2;s;1\r\n\"q\";NA;1.000,5;\"x\"\"\";2\r\nr;1;;3;1",
        ),
        (rich, "sep=\t\ny\ta\tb\tc\tw\np\t1\t2\t3\t4\n"),
    ];
    tables.map(|(data, table)| format!("{data}\0{table}").into()).into()
}

/// A `[data]` as JSON, a zero byte, and a file for a model of 13 inputs.
fn csv(input: &[u8]) -> bool {
    static GRAPH: LazyLock<Graph> = LazyLock::new(|| {
        Graph::from_onnx(&read_files(FIXTURES, |name| name == "dense.onnx")[0]).unwrap()
    });
    let (json, file) = input.split_at(input.iter().position(|&byte| byte == 0).unwrap_or(0));
    records(file);
    let options = covey_model::fit_options(&Training::default(), 0).unwrap();
    let read = || {
        let mut reader = Reader::new(&data::parse(json)?, &GRAPH, Some(&options))?;
        reader.csv(&reader.decode(&file[1..], None)?, Dialect::default())?;
        reader.finish()
    };
    let Ok(dataset) = read() else { return false };
    let [(_, Values::F32(values))] = dataset.inputs.as_slice() else { panic!("not the input") };
    assert!(values.len().is_multiple_of(13), "a row is cut short");
    dataset.validate(&GRAPH, &options).is_ok()
}

/// The same file, for a task of statistics.
fn records(file: &[u8]) {
    let task = "name = 't'\n[statistics]\nmissing = 'skip'\nout_of_range = 'clamp'\nmax_string_bytes = 2\n\
        keys.y = ['p', 'q', 'r', '1']\nfields.c = { type = 'string', operators = ['frequent'] }\n\
        fields.a = { range = [-9, 9], by = 'y', operators = ['variance', 'product', 'histogram'] }";
    let statistics = Task::from_toml(task).unwrap().statistics.unwrap();
    let query = StatisticsQuery::of(&statistics);
    let (numbers, mut encoder) =
        (query.numbers(), Encoder::new(query, statistics.strings()).unwrap());
    let text = String::from_utf8_lossy(file.get(1..).unwrap_or_default());
    if data::add_records(&mut encoder, &text, Dialect::default()).is_ok() {
        assert!(encoder.answers().iter().all(|answers| answers.numbers.len() == numbers));
    }
}

fn arrays() -> Vec<Vec<u8>> {
    let labels = vec![0, 0, 8, 1, 0, 0, 0, 2, 7, 9];
    let images = vec![0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 2, 1, 2, 3, 4];
    vec![labels, images]
}

fn idx(file: &[u8]) -> bool {
    let Ok((shape, values)) = idx::parse(file) else { return false };
    assert_eq!(shape.iter().product::<usize>(), values.len());
    true
}

fn models() -> Vec<Vec<u8>> {
    let mut models = read_files(FIXTURES, |name| name.ends_with(".onnx"));
    models.retain(|model| model.len() < 12_000);
    models
}

/// What the aggregator accepts, a client must be able to load.
fn onnx(file: &[u8]) -> bool {
    _ = Graph::from_bytes(file);
    let Ok(graph) = Graph::from_onnx(file) else { return false };
    let stored = Graph::from_bytes(&graph.to_bytes()).unwrap();
    assert_eq!(stored.parameter_count(), graph.parameter_count());
    graph.check_training(&covey_model::fit_options(&Training::default(), 0).unwrap()).is_ok()
}
