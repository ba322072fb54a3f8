title: Amazon Beauty
description: The data of published tables. It has no text and no times. All settings are default.
seeds: [2020, 2021, 2022]
datasets: [beauty]
models: [SemanticSASRec, CourseBlend]
