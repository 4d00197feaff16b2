//! A large query holds up neither its reader nor other tasks.

use futures_util::StreamExt;

use super::*;

#[tokio::test]
async fn a_reader_gets_a_row_before_the_query_has_ended() {
    let site = Site::sqlite();
    let store = site.open().await;
    let second_row_fails = "SELECT 1 UNION ALL SELECT abs(-9223372036854775807 - 1)";
    let rows = store.database.fetch(second_row_fails).map(|row| row.is_ok());
    assert_eq!(rows.take(2).collect::<Vec<_>>().await, [true, false]);
}

#[tokio::test]
async fn a_task_is_created_while_anothers_rows_are_being_deleted() {
    let site = Site::postgres().await;
    let Host { store, task, .. } = Host::start(&site, &named("t")).await;
    let mut obstacle = store.database.begin().await.unwrap();
    obstacle.execute("SET LOCAL idle_in_transaction_session_timeout = 0").await.unwrap();
    obstacle.execute("SELECT digest FROM blobs FOR UPDATE").await.unwrap();
    let meanwhile = async {
        let waiting = "SELECT query FROM pg_stat_activity WHERE datname = current_database() \
                       AND wait_event_type = 'Lock'";
        let wait = async {
            while store.database.fetch_optional(waiting).await.unwrap().is_none() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap();
        assert!(create(&store, &named("other")).await);
        obstacle.rollback().await.unwrap();
    };
    tokio::join!(store.delete(&task), meanwhile).0.unwrap();
}
