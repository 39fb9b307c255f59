CREATE SCHEMA yb_extract;
CREATE TABLE public.accounts (
    id integer NOT NULL,
    owner text,
    body text,
    gone integer,
    name text,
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
CREATE TABLE yb_extract.rep1_load_6174967e1f61ab76 (
    c1 text NOT NULL,
    c2 text,
    c3 text,
    c5 text
);
CREATE TABLE yb_extract.replicat_indexes (
    replicat text NOT NULL,
    table_schema text NOT NULL,
    table_name text,
    index_name text NOT NULL,
    statements text NOT NULL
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
INSERT INTO public.accounts VALUES (3, 'größe 3', 'a	b', NULL, 'größe 3', 5);
INSERT INTO public.accounts VALUES (4, 'größe 4', 'a	b', NULL, 'größe 4', 5);
INSERT INTO public.accounts VALUES (5, 'größe 5', 'a	b', NULL, 'größe 5', 5);
INSERT INTO public.accounts VALUES (6, 'größe 6', 'a	b', NULL, 'größe 6', 5);
INSERT INTO public.accounts VALUES (7, 'größe 7', 'a	b', NULL, 'größe 7', 5);
INSERT INTO public.accounts VALUES (8, 'größe 8', 'a	b', NULL, 'größe 8', 5);
INSERT INTO public.accounts VALUES (9, 'größe 9', 'a	b', NULL, 'größe 9', 5);
INSERT INTO public.accounts VALUES (10, 'größe 10', 'a	b', NULL, 'größe 10', 5);
INSERT INTO public.accounts VALUES (11, 'größe 11', 'a	b', NULL, 'größe 11', 5);
INSERT INTO public.accounts VALUES (12, 'größe 12', 'a	b', NULL, 'größe 12', 5);
INSERT INTO public.accounts VALUES (13, 'größe 13', 'a	b', NULL, 'größe 13', 5);
INSERT INTO public.accounts VALUES (14, 'größe 14', 'a	b', NULL, 'größe 14', 5);
INSERT INTO public.accounts VALUES (15, 'größe 15', 'a	b', NULL, 'größe 15', 5);
INSERT INTO public.accounts VALUES (16, 'größe 16', 'a	b', NULL, 'größe 16', 5);
INSERT INTO public.accounts VALUES (17, 'größe 17', 'a	b', NULL, 'größe 17', 5);
INSERT INTO public.accounts VALUES (18, 'größe 18', 'a	b', NULL, 'größe 18', 5);
INSERT INTO public.accounts VALUES (19, 'größe 19', 'a	b', NULL, 'größe 19', 5);
INSERT INTO public.accounts VALUES (20, 'größe 20', 'a	b', NULL, 'größe 20', 5);
INSERT INTO public.accounts VALUES (21, 'größe 21', 'a	b', NULL, 'größe 21', 5);
INSERT INTO public.accounts VALUES (22, 'größe 22', 'a	b', NULL, 'größe 22', 5);
INSERT INTO public.accounts VALUES (23, 'größe 23', 'a	b', NULL, 'größe 23', 5);
INSERT INTO public.accounts VALUES (24, 'größe 24', 'a	b', NULL, 'größe 24', 5);
INSERT INTO public.accounts VALUES (25, 'größe 25', 'a	b', NULL, 'größe 25', 5);
INSERT INTO public.accounts VALUES (26, 'größe 26', 'a	b', NULL, 'größe 26', 5);
INSERT INTO public.accounts VALUES (27, 'größe 27', 'a	b', NULL, 'größe 27', 5);
INSERT INTO public.accounts VALUES (28, 'größe 28', 'a	b', NULL, 'größe 28', 5);
INSERT INTO public.accounts VALUES (29, 'größe 29', 'a	b', NULL, 'größe 29', 5);
INSERT INTO public.accounts VALUES (30, 'größe 30', 'a	b', NULL, 'größe 30', 5);
INSERT INTO public.accounts VALUES (31, 'größe 31', 'a	b', NULL, 'größe 31', 5);
INSERT INTO public.accounts VALUES (32, 'größe 32', 'a	b', NULL, 'größe 32', 5);
INSERT INTO public.accounts VALUES (33, 'größe 33', 'a	b', NULL, 'größe 33', 5);
INSERT INTO public.accounts VALUES (34, 'größe 34', 'a	b', NULL, 'größe 34', 5);
INSERT INTO public.accounts VALUES (35, 'größe 35', 'a	b', NULL, 'größe 35', 5);
INSERT INTO public.accounts VALUES (36, 'größe 36', 'a	b', NULL, 'größe 36', 5);
INSERT INTO public.accounts VALUES (37, 'größe 37', 'a	b', NULL, 'größe 37', 5);
INSERT INTO public.accounts VALUES (38, 'größe 38', 'a	b', NULL, 'größe 38', 5);
INSERT INTO public.accounts VALUES (39, 'größe 39', 'a	b', NULL, 'größe 39', 5);
INSERT INTO public.accounts VALUES (40, 'größe 40', 'a	b', NULL, 'größe 40', 5);
INSERT INTO public.accounts VALUES (41, 'größe 41', 'a	b', NULL, 'größe 41', 5);
INSERT INTO public.accounts VALUES (42, 'größe 42', 'a	b', NULL, 'größe 42', 5);
INSERT INTO public.accounts VALUES (43, 'größe 43', 'a	b', NULL, 'größe 43', 5);
INSERT INTO public.accounts VALUES (44, 'größe 44', 'a	b', NULL, 'größe 44', 5);
INSERT INTO public.accounts VALUES (45, 'größe 45', 'a	b', NULL, 'größe 45', 5);
INSERT INTO public.accounts VALUES (46, 'größe 46', 'a	b', NULL, 'größe 46', 5);
INSERT INTO public.accounts VALUES (47, 'größe 47', 'a	b', NULL, 'größe 47', 5);
INSERT INTO public.accounts VALUES (48, 'größe 48', 'a	b', NULL, 'größe 48', 5);
INSERT INTO public.accounts VALUES (49, 'größe 49', 'a	b', NULL, 'größe 49', 5);
INSERT INTO public.accounts VALUES (50, 'größe 50', 'a	b', NULL, 'größe 50', 5);
INSERT INTO public.accounts VALUES (51, 'größe 51', 'a	b', NULL, 'größe 51', 5);
INSERT INTO public.accounts VALUES (52, 'größe 52', 'a	b', NULL, 'größe 52', 5);
INSERT INTO public.accounts VALUES (53, 'größe 53', 'a	b', NULL, 'größe 53', 5);
INSERT INTO public.accounts VALUES (54, 'größe 54', 'a	b', NULL, 'größe 54', 5);
INSERT INTO public.accounts VALUES (55, 'größe 55', 'a	b', NULL, 'größe 55', 5);
INSERT INTO public.accounts VALUES (56, 'größe 56', 'a	b', NULL, 'größe 56', 5);
INSERT INTO public.accounts VALUES (57, 'größe 57', 'a	b', NULL, 'größe 57', 5);
INSERT INTO public.accounts VALUES (58, 'größe 58', 'a	b', NULL, 'größe 58', 5);
INSERT INTO public.accounts VALUES (59, 'größe 59', 'a	b', NULL, 'größe 59', 5);
INSERT INTO public.accounts VALUES (60, 'größe 60', 'a	b', NULL, 'größe 60', 5);
INSERT INTO public.accounts VALUES (61, 'größe 61', 'a	b', NULL, 'größe 61', 5);
INSERT INTO public.accounts VALUES (62, 'größe 62', 'a	b', NULL, 'größe 62', 5);
INSERT INTO public.accounts VALUES (63, 'größe 63', 'a	b', NULL, 'größe 63', 5);
INSERT INTO public.accounts VALUES (64, 'größe 64', 'a	b', NULL, 'größe 64', 5);
INSERT INTO public.accounts VALUES (65, 'größe 65', 'a	b', NULL, 'größe 65', 5);
INSERT INTO public.accounts VALUES (66, 'größe 66', 'a	b', NULL, 'größe 66', 5);
INSERT INTO public.accounts VALUES (67, 'größe 67', 'a	b', NULL, 'größe 67', 5);
INSERT INTO public.accounts VALUES (68, 'größe 68', 'a	b', NULL, 'größe 68', 5);
INSERT INTO public.accounts VALUES (69, 'größe 69', 'a	b', NULL, 'größe 69', 5);
INSERT INTO public.accounts VALUES (70, 'größe 70', 'a	b', NULL, 'größe 70', 5);
INSERT INTO public.accounts VALUES (71, 'größe 71', 'a	b', NULL, 'größe 71', 5);
INSERT INTO public.accounts VALUES (72, 'größe 72', 'a	b', NULL, 'größe 72', 5);
INSERT INTO public.accounts VALUES (73, 'größe 73', 'a	b', NULL, 'größe 73', 5);
INSERT INTO public.accounts VALUES (74, 'größe 74', 'a	b', NULL, 'größe 74', 5);
INSERT INTO public.accounts VALUES (75, 'größe 75', 'a	b', NULL, 'größe 75', 5);
INSERT INTO public.accounts VALUES (76, 'größe 76', 'a	b', NULL, 'größe 76', 5);
INSERT INTO public.accounts VALUES (77, 'größe 77', 'a	b', NULL, 'größe 77', 5);
INSERT INTO public.accounts VALUES (78, 'größe 78', 'a	b', NULL, 'größe 78', 5);
INSERT INTO public.accounts VALUES (79, 'größe 79', 'a	b', NULL, 'größe 79', 5);
INSERT INTO public.accounts VALUES (80, 'größe 80', 'a	b', NULL, 'größe 80', 5);
INSERT INTO public.accounts VALUES (81, 'größe 81', 'a	b', NULL, 'größe 81', 5);
INSERT INTO public.accounts VALUES (82, 'größe 82', 'a	b', NULL, 'größe 82', 5);
INSERT INTO public.accounts VALUES (83, 'größe 83', 'a	b', NULL, 'größe 83', 5);
INSERT INTO public.accounts VALUES (84, 'größe 84', 'a	b', NULL, 'größe 84', 5);
INSERT INTO public.accounts VALUES (85, 'größe 85', 'a	b', NULL, 'größe 85', 5);
INSERT INTO public.accounts VALUES (86, 'größe 86', 'a	b', NULL, 'größe 86', 5);
INSERT INTO public.accounts VALUES (87, 'größe 87', 'a	b', NULL, 'größe 87', 5);
INSERT INTO public.accounts VALUES (88, 'größe 88', 'a	b', NULL, 'größe 88', 5);
INSERT INTO public.accounts VALUES (89, 'größe 89', 'a	b', NULL, 'größe 89', 5);
INSERT INTO public.accounts VALUES (90, 'größe 90', 'a	b', NULL, 'größe 90', 5);
INSERT INTO public.accounts VALUES (91, 'größe 91', 'a	b', NULL, 'größe 91', 5);
INSERT INTO public.accounts VALUES (92, 'größe 92', 'a	b', NULL, 'größe 92', 5);
INSERT INTO public.accounts VALUES (93, 'größe 93', 'a	b', NULL, 'größe 93', 5);
INSERT INTO public.accounts VALUES (94, 'größe 94', 'a	b', NULL, 'größe 94', 5);
INSERT INTO public.accounts VALUES (95, 'größe 95', 'a	b', NULL, 'größe 95', 5);
INSERT INTO public.accounts VALUES (96, 'größe 96', 'a	b', NULL, 'größe 96', 5);
INSERT INTO public.accounts VALUES (97, 'größe 97', 'a	b', NULL, 'größe 97', 5);
INSERT INTO public.accounts VALUES (98, 'größe 98', 'a	b', NULL, 'größe 98', 5);
INSERT INTO public.accounts VALUES (99, 'größe 99', 'a	b', NULL, 'größe 99', 5);
INSERT INTO public.accounts VALUES (100, 'größe 100', 'a	b', NULL, 'größe 100', 5);
INSERT INTO public.accounts VALUES (101, 'größe 101', 'a	b', NULL, 'größe 101', 5);
INSERT INTO public.accounts VALUES (102, 'größe 102', 'a	b', NULL, 'größe 102', 5);
INSERT INTO public.accounts VALUES (103, 'größe 103', 'a	b', NULL, 'größe 103', 5);
INSERT INTO public.accounts VALUES (104, 'größe 104', 'a	b', NULL, 'größe 104', 5);
INSERT INTO public.accounts VALUES (105, 'größe 105', 'a	b', NULL, 'größe 105', 5);
INSERT INTO public.accounts VALUES (106, 'größe 106', 'a	b', NULL, 'größe 106', 5);
INSERT INTO public.accounts VALUES (107, 'größe 107', 'a	b', NULL, 'größe 107', 5);
INSERT INTO public.accounts VALUES (108, 'größe 108', 'a	b', NULL, 'größe 108', 5);
INSERT INTO public.accounts VALUES (109, 'größe 109', 'a	b', NULL, 'größe 109', 5);
INSERT INTO public.accounts VALUES (110, 'größe 110', 'a	b', NULL, 'größe 110', 5);
INSERT INTO public.accounts VALUES (111, 'größe 111', 'a	b', NULL, 'größe 111', 5);
INSERT INTO public.accounts VALUES (112, 'größe 112', 'a	b', NULL, 'größe 112', 5);
INSERT INTO public.accounts VALUES (113, 'größe 113', 'a	b', NULL, 'größe 113', 5);
INSERT INTO public.accounts VALUES (114, 'größe 114', 'a	b', NULL, 'größe 114', 5);
INSERT INTO public.accounts VALUES (115, 'größe 115', 'a	b', NULL, 'größe 115', 5);
INSERT INTO public.accounts VALUES (116, 'größe 116', 'a	b', NULL, 'größe 116', 5);
INSERT INTO public.accounts VALUES (117, 'größe 117', 'a	b', NULL, 'größe 117', 5);
INSERT INTO public.accounts VALUES (118, 'größe 118', 'a	b', NULL, 'größe 118', 5);
INSERT INTO public.accounts VALUES (119, 'größe 119', 'a	b', NULL, 'größe 119', 5);
INSERT INTO public.accounts VALUES (120, 'größe 120', 'a	b', NULL, 'größe 120', 5);
INSERT INTO public.accounts VALUES (121, 'größe 121', 'a	b', NULL, 'größe 121', 5);
INSERT INTO public.accounts VALUES (122, 'größe 122', 'a	b', NULL, 'größe 122', 5);
INSERT INTO public.accounts VALUES (123, 'größe 123', 'a	b', NULL, 'größe 123', 5);
INSERT INTO public.accounts VALUES (124, 'größe 124', 'a	b', NULL, 'größe 124', 5);
INSERT INTO public.accounts VALUES (125, 'größe 125', 'a	b', NULL, 'größe 125', 5);
INSERT INTO public.accounts VALUES (126, 'größe 126', 'a	b', NULL, 'größe 126', 5);
INSERT INTO public.accounts VALUES (127, 'größe 127', 'a	b', NULL, 'größe 127', 5);
INSERT INTO public.accounts VALUES (128, 'größe 128', 'a	b', NULL, 'größe 128', 5);
INSERT INTO public.accounts VALUES (129, 'größe 129', 'a	b', NULL, 'größe 129', 5);
INSERT INTO public.accounts VALUES (130, 'größe 130', 'a	b', NULL, 'größe 130', 5);
INSERT INTO public.accounts VALUES (131, 'größe 131', 'a	b', NULL, 'größe 131', 5);
INSERT INTO public.accounts VALUES (132, 'größe 132', 'a	b', NULL, 'größe 132', 5);
INSERT INTO public.accounts VALUES (133, 'größe 133', 'a	b', NULL, 'größe 133', 5);
INSERT INTO public.accounts VALUES (134, 'größe 134', 'a	b', NULL, 'größe 134', 5);
INSERT INTO public.accounts VALUES (135, 'größe 135', 'a	b', NULL, 'größe 135', 5);
INSERT INTO public.accounts VALUES (136, 'größe 136', 'a	b', NULL, 'größe 136', 5);
INSERT INTO public.accounts VALUES (137, 'größe 137', 'a	b', NULL, 'größe 137', 5);
INSERT INTO public.accounts VALUES (138, 'größe 138', 'a	b', NULL, 'größe 138', 5);
INSERT INTO public.accounts VALUES (139, 'größe 139', 'a	b', NULL, 'größe 139', 5);
INSERT INTO public.accounts VALUES (140, 'größe 140', 'a	b', NULL, 'größe 140', 5);
INSERT INTO public.accounts VALUES (141, 'größe 141', 'a	b', NULL, 'größe 141', 5);
INSERT INTO public.accounts VALUES (142, 'größe 142', 'a	b', NULL, 'größe 142', 5);
INSERT INTO public.accounts VALUES (143, 'größe 143', 'a	b', NULL, 'größe 143', 5);
INSERT INTO public.accounts VALUES (144, 'größe 144', 'a	b', NULL, 'größe 144', 5);
INSERT INTO public.accounts VALUES (145, 'größe 145', 'a	b', NULL, 'größe 145', 5);
INSERT INTO public.accounts VALUES (146, 'größe 146', 'a	b', NULL, 'größe 146', 5);
INSERT INTO public.accounts VALUES (147, 'größe 147', 'a	b', NULL, 'größe 147', 5);
INSERT INTO public.accounts VALUES (148, 'größe 148', 'a	b', NULL, 'größe 148', 5);
INSERT INTO public.accounts VALUES (149, 'größe 149', 'a	b', NULL, 'größe 149', 5);
INSERT INTO public.accounts VALUES (150, 'größe 150', 'a	b', NULL, 'größe 150', 5);
INSERT INTO public.accounts VALUES (0, NULL, 'xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx', NULL, 'größe 1', 5);
INSERT INTO public.items VALUES (1, 'item1');
INSERT INTO public.items VALUES (2, 'item2');
INSERT INTO public.items VALUES (3, 'item3');
INSERT INTO public.items VALUES (4, 'item4');
INSERT INTO public.log VALUES ('b');
INSERT INTO public.log VALUES ('b');
INSERT INTO public.log VALUES (NULL);
INSERT INTO yb_extract.replicat_indexes VALUES ('REP1', 'public', 'items', 'by_name', '["SET default_tablespace = ''''","CREATE INDEX by_name ON public.items USING btree (name)","RESET default_tablespace"]');
INSERT INTO yb_extract.replicat_tables VALUES ('REP1', 'public', 'items', '{"layout":{"schema":"public","table":"items","number":1,"columns":[{"name":"id","type_oid":23,"type_modifier":-1,"type_name":"integer","attnum":1,"not_null":true,"default":null},{"name":"name","type_oid":25,"type_modifier":-1,"type_name":"text","attnum":2,"not_null":false,"default":null}],"key":["id"],"replica_identity":"d","changes":[],"unique_keys":[],"partition_bound":""},"target":["public","items"],"state":"loading","reason":"it is new to the capture, and may have rows already","is_loaded":false,"table_oid":16470,"has_foreign_rows":false,"links":[{"name":"id","attnum":1,"applied_name":"id","applied_type":"integer","is_added":false,"old_rows":null},{"name":"name","attnum":2,"applied_name":"name","applied_type":"text","is_added":false,"old_rows":null}],"kept":{},"applied_key":[1],"is_behind":false,"staging":"","drops_indexes":false,"owes_key":false,"owes_not_null":[],"partition_of":[]}');
INSERT INTO yb_extract.replicat_tables VALUES ('REP1', 'public', 'accounts', '{"layout":{"schema":"public","table":"accounts","number":2,"columns":[{"name":"id","type_oid":23,"type_modifier":-1,"type_name":"integer","attnum":1,"not_null":true,"default":null},{"name":"name","type_oid":25,"type_modifier":-1,"type_name":"text","attnum":2,"not_null":false,"default":null},{"name":"body","type_oid":25,"type_modifier":-1,"type_name":"text","attnum":3,"not_null":false,"default":null},{"name":"tier","type_oid":23,"type_modifier":-1,"type_name":"integer","attnum":5,"not_null":false,"default":"5"}],"key":["id"],"replica_identity":"d","changes":[],"unique_keys":[[2]],"partition_bound":""},"target":["public","accounts"],"state":"loading","reason":"reload requested","is_loaded":true,"table_oid":16443,"has_foreign_rows":false,"links":[{"name":"id","attnum":1,"applied_name":"id","applied_type":"integer","is_added":false,"old_rows":null},{"name":"name","attnum":5,"applied_name":"name","applied_type":"text","is_added":false,"old_rows":null},{"name":"body","attnum":3,"applied_name":"body","applied_type":"text","is_added":false,"old_rows":null},{"name":"tier","attnum":6,"applied_name":"tier","applied_type":"integer","is_added":false,"old_rows":null}],"kept":{"2":"owner","4":"gone"},"applied_key":[1],"is_behind":false,"staging":"rep1_load_6174967e1f61ab76","drops_indexes":false,"owes_key":false,"owes_not_null":[],"partition_of":[]}');
INSERT INTO yb_extract.replicat_tables VALUES ('REP1', 'public', 'log', '{"layout":{"schema":"public","table":"log","number":1,"columns":[{"name":"note","type_oid":25,"type_modifier":-1,"type_name":"text","attnum":1,"not_null":false,"default":null}],"key":[],"replica_identity":"f","changes":[],"unique_keys":[],"partition_bound":""},"target":["public","log"],"state":"live","reason":"","is_loaded":true,"table_oid":16450,"has_foreign_rows":false,"links":[{"name":"note","attnum":1,"applied_name":"note","applied_type":"text","is_added":false,"old_rows":null}],"kept":{},"applied_key":[],"is_behind":false,"staging":"","drops_indexes":false,"owes_key":false,"owes_not_null":[],"partition_of":[]}');
INSERT INTO yb_extract.replicats VALUES ('REP1', 1, '199aa9735866416fba5d43be55a53954', 'localhost', 'bf0af05c15f5490a862cc2185e6db640', '000000001:000000011407:0000000');
ALTER TABLE ONLY public.accounts
    ADD CONSTRAINT accounts_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.items
    ADD CONSTRAINT items_pkey PRIMARY KEY (id);
ALTER TABLE ONLY yb_extract.rep1_load_6174967e1f61ab76
    ADD CONSTRAINT rep1_load_6174967e1f61ab76_pkey PRIMARY KEY (c1);
ALTER TABLE ONLY yb_extract.replicat_indexes
    ADD CONSTRAINT replicat_indexes_pkey PRIMARY KEY (replicat, table_schema, index_name);
ALTER TABLE ONLY yb_extract.replicat_tables
    ADD CONSTRAINT replicat_tables_pkey PRIMARY KEY (replicat, source_schema, source_table);
ALTER TABLE ONLY yb_extract.replicats
    ADD CONSTRAINT replicats_pkey PRIMARY KEY (replicat);
