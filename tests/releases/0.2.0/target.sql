CREATE SCHEMA yb_extract;
CREATE TABLE public.accounts (
    id integer NOT NULL,
    name text,
    body text,
    gone integer,
    tier integer
);
CREATE TABLE public.items (
    id integer NOT NULL,
    name text
);
CREATE TABLE public.log (
    note text
);
ALTER TABLE ONLY public.log REPLICA IDENTITY FULL;
CREATE TABLE yb_extract.rep1_load_f2769081f42d32c2 (
    id bytea NOT NULL,
    copies bigint,
    cells bytea[]
);
CREATE TABLE yb_extract.rep1_removed_20270102_e7657b1a4891 (
    id integer NOT NULL,
    name text,
    body text,
    gone integer,
    tier integer
);
CREATE TABLE yb_extract.replicat_indexes (
    replicat text NOT NULL,
    table_schema text NOT NULL,
    table_name text,
    index_name text NOT NULL,
    statements text NOT NULL
);
CREATE TABLE yb_extract.replicat_parents (
    replicat text NOT NULL,
    state text NOT NULL
);
CREATE TABLE yb_extract.replicat_rows (
    replicat text NOT NULL,
    source_schema text NOT NULL,
    source_table text NOT NULL,
    written text,
    may_replace boolean
);
CREATE TABLE yb_extract.replicat_structure (
    replicat text NOT NULL,
    id text NOT NULL,
    state text NOT NULL
);
CREATE TABLE yb_extract.replicat_tables (
    replicat text NOT NULL,
    source_schema text NOT NULL,
    source_table text NOT NULL,
    state text NOT NULL
);
CREATE TABLE yb_extract.replicats (
    replicat text NOT NULL,
    version integer NOT NULL,
    run text NOT NULL,
    host text NOT NULL,
    trail_id text,
    "position" text
);
INSERT INTO public.accounts VALUES (3, 'größe 3', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (4, 'größe 4', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (5, 'größe 5', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (6, 'größe 6', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (7, 'größe 7', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (8, 'größe 8', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (9, 'größe 9', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (10, 'größe 10', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (11, 'größe 11', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (12, 'größe 12', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (13, 'größe 13', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (14, 'größe 14', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (15, 'größe 15', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (16, 'größe 16', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (17, 'größe 17', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (18, 'größe 18', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (19, 'größe 19', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (20, 'größe 20', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (21, 'größe 21', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (22, 'größe 22', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (23, 'größe 23', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (24, 'größe 24', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (25, 'größe 25', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (26, 'größe 26', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (27, 'größe 27', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (28, 'größe 28', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (29, 'größe 29', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (30, 'größe 30', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (31, 'größe 31', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (32, 'größe 32', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (33, 'größe 33', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (34, 'größe 34', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (35, 'größe 35', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (36, 'größe 36', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (37, 'größe 37', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (38, 'größe 38', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (39, 'größe 39', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (40, 'größe 40', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (41, 'größe 41', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (42, 'größe 42', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (43, 'größe 43', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (44, 'größe 44', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (45, 'größe 45', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (46, 'größe 46', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (47, 'größe 47', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (48, 'größe 48', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (49, 'größe 49', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (50, 'größe 50', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (51, 'größe 51', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (52, 'größe 52', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (53, 'größe 53', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (54, 'größe 54', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (55, 'größe 55', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (56, 'größe 56', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (57, 'größe 57', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (58, 'größe 58', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (59, 'größe 59', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (60, 'größe 60', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (61, 'größe 61', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (62, 'größe 62', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (63, 'größe 63', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (64, 'größe 64', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (65, 'größe 65', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (66, 'größe 66', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (67, 'größe 67', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (68, 'größe 68', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (69, 'größe 69', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (70, 'größe 70', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (71, 'größe 71', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (72, 'größe 72', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (73, 'größe 73', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (74, 'größe 74', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (75, 'größe 75', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (76, 'größe 76', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (77, 'größe 77', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (78, 'größe 78', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (79, 'größe 79', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (80, 'größe 80', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (81, 'größe 81', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (82, 'größe 82', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (83, 'größe 83', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (84, 'größe 84', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (85, 'größe 85', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (86, 'größe 86', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (87, 'größe 87', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (88, 'größe 88', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (89, 'größe 89', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (90, 'größe 90', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (91, 'größe 91', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (92, 'größe 92', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (93, 'größe 93', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (94, 'größe 94', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (95, 'größe 95', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (96, 'größe 96', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (97, 'größe 97', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (98, 'größe 98', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (99, 'größe 99', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (100, 'größe 100', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (101, 'größe 101', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (102, 'größe 102', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (103, 'größe 103', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (104, 'größe 104', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (105, 'größe 105', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (106, 'größe 106', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (107, 'größe 107', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (108, 'größe 108', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (109, 'größe 109', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (110, 'größe 110', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (111, 'größe 111', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (112, 'größe 112', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (113, 'größe 113', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (114, 'größe 114', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (115, 'größe 115', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (116, 'größe 116', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (117, 'größe 117', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (118, 'größe 118', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (119, 'größe 119', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (120, 'größe 120', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (121, 'größe 121', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (122, 'größe 122', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (123, 'größe 123', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (124, 'größe 124', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (125, 'größe 125', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (126, 'größe 126', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (127, 'größe 127', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (128, 'größe 128', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (129, 'größe 129', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (130, 'größe 130', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (131, 'größe 131', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (132, 'größe 132', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (133, 'größe 133', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (134, 'größe 134', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (135, 'größe 135', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (136, 'größe 136', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (137, 'größe 137', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (138, 'größe 138', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (139, 'größe 139', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (140, 'größe 140', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (141, 'größe 141', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (142, 'größe 142', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (143, 'größe 143', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (144, 'größe 144', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (145, 'größe 145', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (146, 'größe 146', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (147, 'größe 147', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (148, 'größe 148', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (149, 'größe 149', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (150, 'größe 150', 'a	b', NULL, 5);
INSERT INTO public.accounts VALUES (0, 'größe 1', 'xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx', NULL, 5);
INSERT INTO public.items VALUES (1, 'item1');
INSERT INTO public.items VALUES (2, 'item2');
INSERT INTO public.items VALUES (3, 'item3');
INSERT INTO public.items VALUES (4, 'item4');
INSERT INTO public.log VALUES ('b');
INSERT INTO public.log VALUES ('b');
INSERT INTO public.log VALUES (NULL);
INSERT INTO yb_extract.rep1_load_f2769081f42d32c2 VALUES ('\x0000000130', 1, '{"\\x30","\\x6772c3b6c39f652031","\\x787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878787878","\\x35"}');
INSERT INTO yb_extract.rep1_removed_20270102_e7657b1a4891 VALUES (1, 'größe 1', 'a	b', NULL, NULL);
INSERT INTO yb_extract.rep1_removed_20270102_e7657b1a4891 VALUES (2, 'größe 2', 'a	b', NULL, NULL);
INSERT INTO yb_extract.replicat_indexes VALUES ('REP1', 'public', 'items', 'by_name', '["SET default_tablespace = ''''","CREATE INDEX by_name ON public.items USING btree (name)","RESET default_tablespace"]');
INSERT INTO yb_extract.replicat_rows VALUES ('REP1', 'public', 'log', '{"count":3,"key_sum":10618002006,"attnums":[1],"by_server":false,"shifts":[],"masked_attnums":[],"masked_labels":[],"full_attnums":[],"alteration":null,"collided":0}', false);
INSERT INTO yb_extract.replicat_rows VALUES ('REP1', 'public', 'accounts', '{"count":149,"key_sum":350392207683,"attnums":[1],"by_server":false,"shifts":[],"masked_attnums":[],"masked_labels":[],"full_attnums":[],"alteration":null,"collided":0}', false);
INSERT INTO yb_extract.replicat_rows VALUES ('REP1', 'public', 'items', '{"count":4,"key_sum":9150383738,"attnums":[1],"by_server":false,"shifts":[],"masked_attnums":[],"masked_labels":[],"full_attnums":[],"alteration":null,"collided":0}', NULL);
INSERT INTO yb_extract.replicat_structure VALUES ('REP1', 'pg_namespace:2200', '{"source":{"id":"pg_namespace:2200","kind":"schema","name":"public"},"key":["schema","","public",""],"generation":1,"target":{"id":"pg_namespace:2200","kind":"schema","name":"public"},"target_key":["schema","","public",""]}');
INSERT INTO yb_extract.replicat_structure VALUES ('REP1', 'pg_constraint:16392', '{"source":{"id":"pg_constraint:16392","kind":"primary key","schema":"public","name":"accounts_pkey","parent":"pg_class:16386","relation_id":16386,"table":["public","accounts"],"columns":[1],"column_names":["id"],"needs":["pg_class:16386","pg_class:16386.1"],"definition":"PRIMARY KEY (id)"},"key":["table","public","accounts","","primary key",""],"generation":1,"target":{"id":"pg_constraint:16470","kind":"primary key","schema":"public","name":"accounts_pkey","relation_id":16464,"table":["public","accounts"],"column_names":["id"]},"target_key":["table","public","accounts","","primary key",""]}');
INSERT INTO yb_extract.replicat_structure VALUES ('REP1', 'pg_class:16386.1/not null', '{"source":{"id":"pg_class:16386.1/not null","kind":"not null","schema":"public","parent":"pg_class:16386.1","relation_id":16386,"table":["public","accounts"],"columns":[1],"column_names":["id"],"needs":["pg_class:16386.1"],"version":"726"},"key":["table","public","accounts","","column","id","not null",""],"generation":1,"target":{"id":"pg_class:16464.1/not null","kind":"not null","schema":"public","relation_id":16464,"table":["public","accounts"],"column_names":["id"]},"target_key":["table","public","accounts","","column","id","not null",""]}');
INSERT INTO yb_extract.replicat_structure VALUES ('REP1', 'pg_constraint:16517', '{"source":{"id":"pg_constraint:16517","kind":"primary key","schema":"public","name":"items_pkey","parent":"pg_class:16511","relation_id":16511,"table":["public","items"],"columns":[1],"column_names":["id"],"needs":["pg_class:16511","pg_class:16511.1"],"definition":"PRIMARY KEY (id)"},"key":["table","public","items","","primary key",""],"generation":1,"target":{"id":"pg_constraint:16525","kind":"primary key","schema":"public","name":"items_pkey","relation_id":16519,"table":["public","items"],"column_names":["id"]},"target_key":["table","public","items","","primary key",""]}');
INSERT INTO yb_extract.replicat_structure VALUES ('REP1', 'pg_class:16518', '{"source":{"id":"pg_class:16518","kind":"index","schema":"public","name":"by_name","parent":"pg_class:16511","relation_id":16511,"table":["public","items"],"columns":[2],"column_names":["name"],"needs":["pg_class:16511","pg_class:16511.2"],"definition":"USING btree (name)"},"key":["table","public","items","","index","by_name"],"generation":1,"target":{"id":"pg_class:16526","kind":"index","schema":"public","name":"by_name","relation_id":16519,"table":["public","items"],"column_names":["name"]},"target_key":["table","public","items","","index","by_name"]}');
INSERT INTO yb_extract.replicat_structure VALUES ('REP1', 'pg_class:16511.1/not null', '{"source":{"id":"pg_class:16511.1/not null","kind":"not null","schema":"public","parent":"pg_class:16511.1","relation_id":16511,"table":["public","items"],"columns":[1],"column_names":["id"],"needs":["pg_class:16511.1"],"version":"783"},"key":["table","public","items","","column","id","not null",""],"generation":1,"target":{"id":"pg_class:16519.1/not null","kind":"not null","schema":"public","relation_id":16519,"table":["public","items"],"column_names":["id"]},"target_key":["table","public","items","","column","id","not null",""]}');
INSERT INTO yb_extract.replicat_structure VALUES ('REP1', '', '{"position":"000000001:000000011137:0000000","is_due":false,"catalog":"16422 15","start":{"structure":null,"tables":[]}}');
INSERT INTO yb_extract.replicat_tables VALUES ('REP1', 'public', 'log', '{"layout":{"schema":"public","table":"log","number":1,"columns":[{"name":"note","type_oid":25,"type_modifier":-1,"type_name":"text","attnum":1,"not_null":false,"default":null,"plain_type":"","money":null,"mask":null,"in_root":null}],"key":[],"replica_identity":"f","changes":[],"unique_keys":[],"partition_bound":"","inherits":[],"generated":[],"keeps_rows":false,"generated_from":[],"tokens":[],"row_filter":"","derivation":null},"target":["public","log"],"state":"live","reason":"","is_loaded":true,"awaits_first_load":false,"may_lack_rows":false,"table_oid":16471,"has_foreign_rows":false,"links":[{"name":"note","attnum":1,"applied_name":"note","applied_type":"text","is_added":false,"old_rows":null,"is_unfilled":false,"awaits_domain":false,"collation":null,"is_made":false}],"kept":{},"applied_key":[],"is_behind":false,"staging":"","drops_indexes":false,"owes_key":false,"owes_not_null":[],"partition_of":[],"outdated_parents":[],"misplaced":"","renamed_from":null,"lost_name":null,"keeps_target":false,"owes_drop":false,"departed_as":null,"owed":[],"taken_early":null,"cells":[],"is_whole":false,"is_truncated":false,"is_admitted":false,"merge":null,"parking":"","removals":{},"former_removals":{},"provenance":{"relation_id":16395,"attnums":{"note":1},"source_number":1},"is_merging_early":false,"is_partly_counted":false,"has_staged_changes":false,"once_generated":[],"cause":null,"discards":{"rows":0,"exceptions":0,"last":null,"doubt":""},"former_keys":[],"is_staging_unfit":false,"unmerged":[],"column_state":{},"taken_until":null,"missed_at":"","source_numbers":{}}');
INSERT INTO yb_extract.replicat_tables VALUES ('REP1', 'public', 'accounts', '{"layout":{"schema":"public","table":"accounts","number":2,"columns":[{"name":"id","type_oid":23,"type_modifier":-1,"type_name":"integer","attnum":1,"not_null":true,"default":null,"plain_type":"","money":null,"mask":null,"in_root":null},{"name":"name","type_oid":25,"type_modifier":-1,"type_name":"text","attnum":2,"not_null":false,"default":null,"plain_type":"","money":null,"mask":null,"in_root":null},{"name":"body","type_oid":25,"type_modifier":-1,"type_name":"text","attnum":3,"not_null":false,"default":null,"plain_type":"","money":null,"mask":null,"in_root":null},{"name":"tier","type_oid":23,"type_modifier":-1,"type_name":"integer","attnum":5,"not_null":false,"default":"5","plain_type":"","money":null,"mask":null,"in_root":null}],"key":["id"],"replica_identity":"d","changes":[],"unique_keys":[[2]],"partition_bound":"","inherits":[],"generated":[],"keeps_rows":false,"generated_from":[],"tokens":[],"row_filter":"","derivation":null},"target":["public","accounts"],"state":"loading","reason":"reload requested","is_loaded":true,"awaits_first_load":false,"may_lack_rows":false,"table_oid":16464,"has_foreign_rows":false,"links":[{"name":"id","attnum":1,"applied_name":"id","applied_type":"integer","is_added":false,"old_rows":null,"is_unfilled":false,"awaits_domain":false,"collation":null,"is_made":false},{"name":"name","attnum":2,"applied_name":"name","applied_type":"text","is_added":false,"old_rows":null,"is_unfilled":false,"awaits_domain":false,"collation":null,"is_made":false},{"name":"body","attnum":3,"applied_name":"body","applied_type":"text","is_added":false,"old_rows":null,"is_unfilled":false,"awaits_domain":false,"collation":null,"is_made":false},{"name":"tier","attnum":5,"applied_name":"tier","applied_type":"integer","is_added":false,"old_rows":null,"is_unfilled":false,"awaits_domain":false,"collation":null,"is_made":true}],"kept":{"4":"gone"},"applied_key":[1],"is_behind":false,"staging":"rep1_load_f2769081f42d32c2","drops_indexes":false,"owes_key":false,"owes_not_null":[],"partition_of":[],"outdated_parents":[],"misplaced":"","renamed_from":null,"lost_name":null,"keeps_target":false,"owes_drop":false,"departed_as":null,"owed":[],"taken_early":null,"cells":[{"name":"id","attnum":0,"applied_name":"","applied_type":"","is_added":false,"old_rows":null,"is_unfilled":false,"awaits_domain":false,"collation":null,"is_made":false},{"name":"name","attnum":0,"applied_name":"","applied_type":"","is_added":false,"old_rows":null,"is_unfilled":false,"awaits_domain":false,"collation":null,"is_made":false},{"name":"body","attnum":0,"applied_name":"","applied_type":"","is_added":false,"old_rows":null,"is_unfilled":false,"awaits_domain":false,"collation":null,"is_made":false},{"name":"tier","attnum":0,"applied_name":"","applied_type":"","is_added":false,"old_rows":null,"is_unfilled":false,"awaits_domain":false,"collation":null,"is_made":false}],"is_whole":false,"is_truncated":false,"is_admitted":false,"merge":null,"parking":"","removals":{"rep1_removed_20270102_e7657b1a4891":{"1":"id","2":"name","3":"body","4":"gone","5":"tier"}},"former_removals":{},"provenance":{"table":["public","accounts"],"table_oid":16464,"columns":{"1":{"name":"id","masks":{"id":null}},"2":{"name":"name","masks":{"name":null}},"3":{"name":"body","masks":{"body":null}},"4":{"name":"gone","masks":{"gone":null}},"5":{"name":"tier","masks":{"tier":null}}},"scopes":[[]],"relation_id":16386,"attnums":{"id":1,"name":2,"body":3,"tier":5},"source_number":2,"freed_names":["owner","gone"]},"is_merging_early":false,"is_partly_counted":false,"has_staged_changes":false,"once_generated":[],"cause":"missed_changes","discards":{"rows":0,"exceptions":0,"last":null,"doubt":""},"former_keys":[],"is_staging_unfit":false,"unmerged":[],"column_state":{"former_objects":[{"key":["table","public","accounts","","unique constraint","accounts_owner_key"],"definition":"UNIQUE (owner)"}]},"taken_until":null,"missed_at":"","source_numbers":{}}');
INSERT INTO yb_extract.replicat_tables VALUES ('REP1', 'public', 'items', '{"layout":{"schema":"public","table":"items","number":1,"columns":[{"name":"id","type_oid":23,"type_modifier":-1,"type_name":"integer","attnum":1,"not_null":true,"default":null,"plain_type":"","money":null,"mask":null,"in_root":null},{"name":"name","type_oid":25,"type_modifier":-1,"type_name":"text","attnum":2,"not_null":false,"default":null,"plain_type":"","money":null,"mask":null,"in_root":null}],"key":["id"],"replica_identity":"d","changes":[],"unique_keys":[],"partition_bound":"","inherits":[],"generated":[],"keeps_rows":false,"generated_from":[],"tokens":[],"row_filter":"","derivation":null},"target":["public","items"],"state":"loading","reason":"it is new to the capture, and may have rows already","is_loaded":false,"awaits_first_load":true,"may_lack_rows":false,"table_oid":16519,"has_foreign_rows":false,"links":[{"name":"id","attnum":1,"applied_name":"id","applied_type":"integer","is_added":false,"old_rows":null,"is_unfilled":false,"awaits_domain":false,"collation":null,"is_made":false},{"name":"name","attnum":2,"applied_name":"name","applied_type":"text","is_added":false,"old_rows":null,"is_unfilled":false,"awaits_domain":false,"collation":null,"is_made":false}],"kept":{},"applied_key":[1],"is_behind":false,"staging":"","drops_indexes":false,"owes_key":false,"owes_not_null":[],"partition_of":[],"outdated_parents":[],"misplaced":"","renamed_from":null,"lost_name":null,"keeps_target":false,"owes_drop":false,"departed_as":null,"owed":[],"taken_early":null,"cells":[],"is_whole":false,"is_truncated":false,"is_admitted":false,"merge":null,"parking":"","removals":{},"former_removals":{},"provenance":{"relation_id":16511,"attnums":{"id":1,"name":2},"source_number":1},"is_merging_early":false,"is_partly_counted":false,"has_staged_changes":false,"once_generated":[],"cause":"missed_changes","discards":{"rows":0,"exceptions":0,"last":null,"doubt":""},"former_keys":[],"is_staging_unfit":false,"unmerged":[],"column_state":{},"taken_until":null,"missed_at":"","source_numbers":{}}');
INSERT INTO yb_extract.replicats VALUES ('REP1', 1, '1798905221899148:4e797b5603a541cb806cdf19e41f0705', 'localhost', '421fa42d12554fe5b4c575183f44fee1', '000000001:000000018725:0000000');
ALTER TABLE ONLY public.accounts
    ADD CONSTRAINT accounts_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.items
    ADD CONSTRAINT items_pkey PRIMARY KEY (id);
ALTER TABLE ONLY yb_extract.rep1_load_f2769081f42d32c2
    ADD CONSTRAINT rep1_load_f2769081f42d32c2_pkey PRIMARY KEY (id);
ALTER TABLE ONLY yb_extract.replicat_indexes
    ADD CONSTRAINT replicat_indexes_pkey PRIMARY KEY (replicat, table_schema, index_name);
ALTER TABLE ONLY yb_extract.replicat_parents
    ADD CONSTRAINT replicat_parents_pkey PRIMARY KEY (replicat);
ALTER TABLE ONLY yb_extract.replicat_rows
    ADD CONSTRAINT replicat_rows_pkey PRIMARY KEY (replicat, source_schema, source_table);
ALTER TABLE ONLY yb_extract.replicat_structure
    ADD CONSTRAINT replicat_structure_pkey PRIMARY KEY (replicat, id);
ALTER TABLE ONLY yb_extract.replicat_tables
    ADD CONSTRAINT replicat_tables_pkey PRIMARY KEY (replicat, source_schema, source_table);
ALTER TABLE ONLY yb_extract.replicats
    ADD CONSTRAINT replicats_pkey PRIMARY KEY (replicat);
