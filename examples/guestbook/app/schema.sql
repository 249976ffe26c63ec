create table if not exists entries (
    made timestamptz not null default now(),
    words text not null
);
