//! Task files, good and bad.

use std::time::Duration;

use covey_shared::task::Task;

const LEAST: &str = "name = \"penguins\"\nmodel = \"penguins.onnx\"\n";

#[test]
fn only_name_and_model_are_required() {
    let task = Task::from_toml(LEAST).unwrap();
    assert_eq!((task.rounds, task.train.learning_rate, task.train.batch_size), (None, 0.01, 32));
    assert_eq!((task.round.clients, task.round.min_clients), (10, 3));
    assert_eq!(
        (task.round.deadline, task.round.step_timeout),
        (Duration::from_secs(120), Duration::from_secs(10))
    );
    assert_eq!((task.secure.max_dropout, task.secure.max_collusion), (0.3, 0.05));
}

#[test]
fn the_servers_defaults_suit_its_optimizer() {
    for (optimizer, expected) in
        [("fedavg", (1.0, 0.0)), ("momentum", (1.0, 0.9)), ("yogi", (0.01, 0.9))]
    {
        let task = Task::from_toml(&format!("{LEAST}[server]\noptimizer = '{optimizer}'")).unwrap();
        assert_eq!((task.server.learning_rate, task.server.momentum), expected);
    }
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let text = format!("{LEAST}[round]\ndeadline = \"1m 30s\"\n[server]\nlearning_rate = 1\n");
    let saved = format!("\u{feff}{}", text.replace('\n', "\r\n").trim_end());
    assert_eq!(Task::from_toml(&saved).unwrap(), Task::from_toml(&text).unwrap());
}

#[test]
fn a_change_keeps_the_other_keys_and_obeys_the_same_rules() {
    let file = |text: &str| Task::from_toml(&format!("{LEAST}{text}")).unwrap();
    let task = file("rounds = 5\n[train]\nepochs = 2\nlearning_rate = 0.5");
    let change = |patch: &str| task.changed(&serde_json::from_str(patch).unwrap());
    assert_eq!(change("{}").unwrap(), task);
    assert_eq!(
        change(r#"{"rounds": null, "train": {"learning_rate": 1, "loss": {"output": "y"}}}"#)
            .unwrap(),
        file("[train]\nepochs = 2\nlearning_rate = 1.0\nloss = { output = \"y\" }")
    );
    let adam = change(r#"{"server": {"optimizer": "adam"}}"#).unwrap().server;
    assert_eq!((adam.learning_rate, adam.momentum), (0.01, 0.9));
    let patch = serde_json::from_str(r#"{"tables": {"a": {"optimizer": "adam"}}}"#).unwrap();
    let table = &file("[tables.a]\nscale = 2.0").changed(&patch).unwrap().tables["a"];
    assert_eq!((table.learning_rate, table.scale), (Some(0.01), Some(2.0)));
    for (patch, expected) in [
        (r#"{"train": {"epoch": 3}}"#, "did you mean `train.epochs`"),
        (r#"{"rounnds": null}"#, "did you mean `rounds`"),
        (r#"{"round": {"clients": 1}}"#, "`round.clients` must be"),
        (r#"{"rounds": "many"}"#, "`rounds` is wrong"),
    ] {
        let message = change(patch).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn errors_name_the_key() {
    let cases = [
        (
            "[train]\nlearning_rat = 1",
            "unknown key `train.learning_rat`; did you mean `train.learning_rate`?",
        ),
        ("[server]\nlearningRate = 1", "did you mean `server.learning_rate`?"),
        ("learning_rate = 0.1", "did you mean `train.learning_rate`?"),
        ("[train]\nclients = 5", "did you mean `round.clients`?"),
        ("[trian]\nepochs = 1", "unknown key `trian`; did you mean `train`?"),
        ("round = [4]", "`round` must be a table"),
        ("[round]\ndeadline = \"18446744073709551615s 1000000000ns\"", "`round.deadline` is wrong"),
        ("[round]\ndeadline = \"18446744073709551615s1000ms\"", "`round.deadline` is wrong"),
        ("rounds = 0", "`rounds` must be at least 1"),
        ("[train]\nepochs = \"two\"", "`train.epochs` is wrong"),
        ("[train]\nbatch_size = -1", "`train.batch_size` is wrong"),
        ("[train]\nlearning_rate = nan", "`train.learning_rate` must be a positive number"),
        ("[train]\nloss = { name = \"x\" }", "`train.loss` is wrong"),
        ("[train]\nmomentum = 1", "`train.momentum` must be"),
        ("[train]\nmax_grad_norm = 0", "`train.max_grad_norm` must be"),
        ("[round]\ndeadline = 30", "`round.deadline` is wrong"),
        ("[round]\nstep_timeout = \"0s\"", "`round.step_timeout` must be between"),
        ("[round]\nclients = 1", "`round.clients` must be between 2 and 10000"),
        ("[round]\nmin_clients = 1", "`round.min_clients` must be between 2"),
        ("[round]\nmin_clients = 11", "`round.min_clients` must be between 2"),
        ("[secure]\nmax_dropout = 1.5", "`secure.max_dropout` must be"),
        ("[secure]\nmax_dropout = 0.5", "no safe threshold for a cohort of 3"),
        ("[data]\nscale = \"big\"", "`data.scale` is wrong"),
        ("[data]\nclasses = [\"a\", \"a\"]", "`data.classes` lists \"a\" twice"),
        ("[server]\noptimizer = \"lion\"", "`server.optimizer` is wrong"),
        ("[privacy]\nclip_norm = 1", "`privacy` needs one of"),
        ("[server]\nlearning_rate = -1", "`server.learning_rate` must be a positive number"),
        ("[server]\nmomentum = 0.9", "`server.momentum` has no effect on \"fedavg\""),
        ("[server]\noptimizer = 'adam'\nmomentum = 1", "`server.momentum` must be"),
        ("[server]\nbeta2 = -0.1", "`server.beta2` must be"),
        ("[server]\ntau = 0", "`server.tau` must be a positive number"),
        ("[train]\nproximal = -1", "`train.proximal` must be a number from 0"),
        ("[train]\nproximal = 101", "each step overshoots"),
        ("[schedule]\nfactor = 0.5", "`schedule.decay` must be"),
        ("[schedule]\ndecay = 'step'\nfactor = 2", "`schedule.factor` must be between"),
        ("[schedule]\ndecay = 'cosine'", "`schedule.rounds` is required"),
        ("rounds = 9\n[schedule]\ndecay = 'cosine'\nfactor = 0\nrounds = 8", "rate to 0"),
        ("rounds = 9\n[schedule]\ndecay = 'step'", "`schedule.rounds` is required"),
        ("[round]\nconcurrency = 20", "`round.concurrency` applies only with"),
        ("[round]\nmode = 'async'\nconcurrency = 9", "`round.concurrency` must be between"),
        ("[round]\nmode = 'async'\nmax_staleness = 101", "`round.max_staleness` must be at most"),
        ("rounds = ", "line 3"),
    ];
    for (extra, expected) in cases {
        let message = Task::from_toml(&format!("{LEAST}{extra}")).unwrap_err().to_string();
        assert!(message.contains(expected), "{extra}: {message}");
    }
    for (text, expected) in [
        ("", "`name` is required"),
        ("name = \"a\"", "`model` is required"),
        ("name = \"../a\"\nmodel = \"m\"", "`name` must be"),
    ] {
        assert!(Task::from_toml(text).unwrap_err().to_string().contains(expected), "{text}");
    }
}

#[test]
fn a_round_splits_into_exactly_its_clients() {
    for (clients, size, least, expected) in [
        (10, 4, 3, vec![4, 3, 3]),
        (10, 3, 3, vec![4, 3, 3]),
        (6, 5, 5, vec![6]),
        (100, 30, 3, vec![25; 4]),
        (5, 100, 3, vec![5]),
    ] {
        let round = format!("clients = {clients}\ncohort_size = {size}\nmin_clients = {least}");
        let round =
            Task::from_toml(&format!("name = 't'\nmodel = 'm'\n[round]\n{round}")).unwrap().round;
        let mut sizes: Vec<u32> = Vec::new();
        while sizes.iter().sum::<u32>() < clients {
            sizes.push(round.next_cohort(sizes.iter().sum()));
        }
        assert_eq!(sizes, expected);
    }
}
